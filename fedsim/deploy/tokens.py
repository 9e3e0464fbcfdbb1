"""Tokens by which a device has its own key registered. Each works once, and expires."""

import hashlib
import json
import logging
import secrets
import time
from contextlib import suppress
from datetime import datetime
from typing import Any

from fedsim.core.errors import RefusalError
from fedsim.core.storage.atomic import write_atomically
from fedsim.deploy.server_bundle import PLAIN_NAME, ServerBundle

logger = logging.getLogger(__name__)

DEFAULT_DAYS = 14.0


def issue(bundle: ServerBundle, name: str, days: float) -> str:
    """It replaces any earlier token of this device. The server keeps only its digest."""
    token = f"{name}.{secrets.token_urlsafe(32)}"
    facts = {"sha256": _digest(token), "expires": time.time() + days * 86400}
    bundle.device_file(name, "token").parent.mkdir(exist_ok=True)
    write_atomically(bundle.device_file(name, "token"), json.dumps(facts))
    return token


def expiry(bundle: ServerBundle, name: str) -> float | None:
    """Of the device's last token, in seconds since 1970."""
    with suppress(FileNotFoundError):
        return float(json.loads(bundle.device_file(name, "token").read_text())["expires"])
    return None


def redeem(
    bundle: ServerBundle, token: str, public_key: bytes, devices: dict[str, bytes | None]
) -> str:
    """Returns the device's name. The key replaces any that it had among the `devices`.

    Raises `RefusalError`, which the device is told.
    """
    from fedsim.runtimes.superlink.keys import is_public_key  # which every command would load

    name = token.partition(".")[0]
    if devices.get(name) == public_key:  # the answer to its first request was lost
        return name
    path = bundle.device_file(name, "token") if PLAIN_NAME.fullmatch(name) else None
    facts: dict[str, Any] = json.loads(path.read_text()) if path and path.exists() else {}
    if path is None or not secrets.compare_digest(facts.get("sha256", ""), _digest(token)):
        raise RefusalError("it was never added, or was revoked, or its token has been used")
    if time.time() > facts["expires"]:
        day = datetime.fromtimestamp(facts["expires"]).date()
        raise RefusalError(f"its token expired on {day}")
    if not is_public_key(public_key) or public_key in devices.values():
        raise RefusalError("its key is damaged, or is another device's")
    write_atomically(path, json.dumps(facts | {"sha256": ""}))  # spent first, in case of a crash
    write_atomically(bundle.device_file(name, "pub"), public_key)
    logger.warning("%s has enrolled its key.", name)
    return name


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
