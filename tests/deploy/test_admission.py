"""Who may join a server, and with what weight."""

from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import RecordDict
from torch import tensor

from fedsim.core.errors import RefusalError, RunError
from fedsim.deploy import tokens
from fedsim.deploy.roster import Admission, Roster
from fedsim.deploy.server_bundle import ServerBundle
from fedsim.federation.messages import to_record
from fedsim.runtimes.superlink.keys import public_bytes


def new_key():
    return public_bytes(ec.generate_private_key(ec.SECP256R1()))


def test_a_token_works_once_before_it_expires_and_until_its_device_is_revoked(tmp_path):
    bundle, key = ServerBundle(tmp_path), new_key()

    def refusal(token, key):
        with pytest.raises(RefusalError) as refused:
            tokens.redeem(bundle, token, key, bundle.devices())
        return str(refused.value)

    assert "expired" in refusal(tokens.issue(bundle, "a", -1), key)
    token, other = tokens.issue(bundle, "a", 1), tokens.issue(bundle, "b", 1)
    assert token not in "".join(path.read_text() for path in tmp_path.rglob("*.*"))
    for forged in ("", "a.", "../a", token[:-1], "b" + token[1:]):
        assert "never added" in refusal(forged, key)
    assert "damaged" in refusal(token, b"no key")
    for _ in range(2):  # the device may not have got the first answer
        assert tokens.redeem(bundle, token, key, bundle.devices()) == "a"
    assert bundle.devices() == {"a": key, "b": None}
    assert "has been used" in refusal(token, new_key())
    assert "another device's" in refusal(other, key)
    bundle.revoke("b")
    assert "revoked" in refusal(other, new_key())


def admission(claims, max_samples=0):
    def exchange(query, clients, *_, **__):
        for client in clients:
            query.receive(
                client, RecordDict({"roster": to_record({"sizes": tensor([claims[client]])})})
            )
        return {}

    names = [f"d{client}" for client in range(len(claims))]
    messenger = SimpleNamespace(names=names, exchange=exchange, forget=lambda _: None)
    bundle = SimpleNamespace(
        settings=lambda: SimpleNamespace(max_samples=max_samples), devices=lambda: names
    )
    return Admission(messenger, bundle, None), Roster(list(names))


@pytest.mark.parametrize(
    ("claims", "max_samples"),
    [([300, 100], 0), ([500] + [100] * 5, 0), ([10**6, 5], 10**6), ([7], 0), ([10**6, 5], None)],
)
def test_believable_claims_are_taken_as_they_are(claims, max_samples):
    asking, roster = admission(claims, max_samples)
    assert asking.begin(roster, len(claims)).sizes == claims


@pytest.mark.parametrize("claims", [[100, 301], [100] * 5 + [501], [10**9] * 2 + [1, 10**12]])
def test_a_claim_that_would_own_the_mean_is_refused(claims):
    asking, roster = admission(claims)
    with pytest.raises(RunError, match=f"d{len(claims) - 1} .* raise max_samples"):
        asking.begin(roster, len(claims))
    assert asking.begin(roster, 1).sizes == claims[:-1]
    grown = asking.recount(Roster(roster.names, sizes=[*claims[:-1], 1]), [len(claims) - 1])
    assert "does not believe" in str(*grown.values())
