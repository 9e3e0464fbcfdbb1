"""A private run's checksum of its data, which tells others nothing about the clients' samples.

A plain checksum would let anyone who knows all other samples test a guess of the last. So the
clients' part is keyed by a secret of this user's, and only she can check it. Anybody can check the
public part: the server's samples and the clients' sizes.
"""

import hashlib
import hmac
import secrets
from contextlib import suppress

from filelock import FileLock

from fedsim.core.locations import state_folder
from fedsim.core.storage.atomic import write_secret

_KEY_OF_THIS_PROCESS = secrets.token_bytes(32)


def private_checksum(public: str, whole: str) -> str:
    key = _users_key()
    owner, keyed = hashlib.sha256(key), hmac.new(key, whole.encode(), "sha256")
    return f"{public}:{owner.hexdigest()[:16]}:{keyed.hexdigest()[:16]}"


def is_same_data(checksum: str, other: object) -> bool:
    """For two checksums of any kind."""
    ours, theirs = checksum.split(":"), str(other).split(":")
    have_other_owners = len(ours) == len(theirs) > 1 and ours[1] != theirs[1]
    return ours[0] == theirs[0] if have_other_owners else ours == theirs


def _users_key() -> bytes:
    path = state_folder("keys") / "checksums.key"
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not (path.exists() and path.stat().st_size):
                write_secret(path, secrets.token_bytes(32))
            return path.read_bytes()
    return _KEY_OF_THIS_PROCESS
