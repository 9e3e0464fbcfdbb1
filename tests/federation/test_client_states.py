import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_identical, checkpoint

import fedsim
from fedsim.federation.node import client_states
from fedsim.federation.node.client_states import ClientStates
from fedsim.runtimes.local import LocalGrid

CLIENTS = np.array([1, 4, 5, 9, 12])
ROUND = st.tuples(
    st.sets(st.sampled_from(CLIENTS.tolist()), min_size=1), st.booleans(), st.booleans()
)


@settings(max_examples=40)
@given(st.sampled_from([0, 50, 10_000]), st.lists(ROUND, max_size=8))
def test_the_store_is_a_dictionary_whatever_its_budget(budget, rounds):
    initial = {"u": torch.zeros(3), "n": torch.tensor(-1)}
    states, expected = ClientStates(initial, CLIENTS, budget), dict.fromkeys(CLIENTS, (0, -1))
    for token, (chosen, whole, accepted) in enumerate(rounds, start=1):
        clients = np.array(sorted(chosen))
        values = torch.from_numpy(clients + 100 * token)
        states.propose(
            clients, {"u": values[:, None].expand(-1, 3)} | ({"n": values} if whole else {})
        )
        states.seal(token)
        states.settle(token if accepted else 0)
        for client, value in zip(clients, values.tolist(), strict=True):
            if accepted:
                expected[client] = value, value if whole else expected[client][1]
    copy = ClientStates(initial, CLIENTS, 50)
    copy.restore(states.snapshot())
    assert not len(states.snapshot().clients)
    for store in (states, copy):
        rows = store.gather(CLIENTS)
        assert [*zip(rows["u"][:, 2].tolist(), rows["n"].tolist(), strict=True)] == [
            *expected.values()
        ]


KEYS = {"strategy.name": "scaffold", "partition.clients": 30, "server.clients_per_round": 3}
KEYS |= {"model.name": "linear", "server.evaluate_every": 0, "rounds": 25}


def test_state_on_disk_and_in_many_segments_gives_the_same_bits(run, monkeypatch):
    plain = run(KEYS).folder
    monkeypatch.setattr(client_states, "_PIECE_BYTES", 3000)
    keys = KEYS | {"runtime.state_megabytes": 0, "runtime.checkpoint_seconds": 0}
    folder = run(keys, stop_after=18).folder
    fedsim.resume(folder, quiet=True)
    torch.testing.assert_close(
        checkpoint(folder)["client/control"], checkpoint(plain)["client/control"], atol=0, rtol=0
    )
    assert bytes_in(folder / "states") < 2.1 * bytes_in(plain / "states")


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_a_checkpoint_writes_only_the_clients_that_changed(run):
    folder = run(KEYS, stop_after=24).folder
    before = bytes_in(folder / "states")
    fedsim.resume(folder, quiet=True)
    assert bytes_in(folder / "states") - before == pytest.approx(3 * 650 * 4, abs=300)
    assert_identical(folder, run(KEYS).folder)


def test_under_fedavg_a_larger_cohort_adds_only_its_numbers_and_logs(run, monkeypatch):
    """Every grid carries the same messages, so this holds on Ray too."""
    deliver, traffic = LocalGrid.deliver, []

    def counting(self, messages):
        replies = deliver(self, messages)
        records = [r for m in (*messages, *replies) for r in m.content.array_records.values()]
        if messages[0].metadata.message_type == "train":
            traffic.append(sum(record.count_bytes() for record in records))
        return replies

    monkeypatch.setattr(LocalGrid, "deliver", counting)
    for cohort in (2, 202):
        run({"rounds": 1, "partition.clients": 300, "server.clients_per_round": cohort})
    # Its number and epochs go down; its number, size, two flags and seven logs come back.
    assert (traffic[1] - traffic[0]) / 200 == pytest.approx(2 * 8 + 2 * 8 + 2 + 7 * 8, abs=1)
