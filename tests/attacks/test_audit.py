import csv
import re
from pathlib import Path

import pytest
from fedsim.attacks import attack
from support import invoke

from fedsim.federation.stages.recording.store import recorded

SCENARIO = """
rounds = 4
data = { name = "digits", train_size = 24 }
partition.clients = 6
client.lr = 0.3
privacy.noise_seed = 0
"""


def rows_of(path):
    with Path(path).open() as file:
        return [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


@pytest.mark.slow
def test_an_audit_trades_accuracy_against_epsilon_and_the_attacks():
    Path("<b>.toml").write_text(SCENARIO + "record.most_clients = 2")
    arguments = ["audit", "<b>.toml", "--noise=0,1", "--iterations=60", "--out=out"]
    result = invoke(*arguments)
    assert result.exit_code == 0, result.stderr
    bare, noisy = rows_of("out/audit.csv")
    assert noisy["empirical_epsilon"] < noisy["epsilon"] < bare["epsilon"] == float("inf")
    assert noisy["test_accuracy"] < bare["test_accuracy"]
    assert noisy["psnr"] < noisy["blind_psnr"] + 0.5 < bare["psnr"] - 5
    assert noisy["membership_auc"] < 0.8 < 0.99 < bare["membership_auc"]
    assert (bare["recovered"], bare["blind_recovered"], bare["samples"]) == (8, 0, 8)
    attacked = [(r["client"], r["round"], r["rounds"]) for r in rows_of("out/audit-updates.csv")]
    assert attacked == [(c, *rounds) for c in (0, 1) for rounds in ((1, 1), (4, 1), (4, 4))] * 2
    page, printed = Path("out/audit.html").read_text(), " ".join(result.stdout.split())
    for words in ("in rounds 1 to 4", "those after round 4", "cut to 60", "no better"):
        assert (words in page, words in printed) == (True, True)
    assert "<b>" not in page
    assert page.count("data:image/png") == 16
    to_hand_on = re.findall(r'<img [^>]*title="([^"]*)"', Path("out/findings.html").read_text())
    assert to_hand_on == ["audit.png", "roc.png", "roc.png"]
    again = invoke(*arguments)
    assert (again.stdout, "Attacking" in again.stderr) == (result.stdout, False)


def test_it_says_that_noise_at_the_server_comes_after_the_update():
    Path("a.toml").write_text(SCENARIO + 'privacy.noise_at = "server"\nrecord.rounds = [2]')
    options = "--noise=1", "--iterations=60", "--set=record.clients=[3]"
    printed = " ".join(invoke("audit", "a.toml", *options).stdout.split())
    assert "the attacks see each update before the noise" in printed
    assert (
        "recovered 4 of 4 samples, and a blind guess 0, with 4 from client 3 in round 2" in printed
    )


@pytest.mark.slow
def test_under_secure_aggregation_only_sums_are_attacked_and_the_server_also_lies():
    Path("a.toml").write_text(SCENARIO + "server.secure_aggregation = true")
    options = "--noise=0", "--iterations=10", "--set=client.lr=0.001", "--out=out"
    result = invoke("audit", "a.toml", *options, "--set=client.optimizer=adam")
    assert result.exit_code == 0, result.stderr
    first_lines = " ".join(result.stdout.split("\n\n")[0].split())
    assert ("only sums were attacked" in first_lines, "Adam" in first_lines) == (True, True)
    (figures,) = rows_of("out/audit.csv")
    assert figures["samples"] == figures["planted_samples"] == 24
    assert figures["planted_recovered"] > figures["planted_blind_recovered"]
    assert "client" not in rows_of("out/audit-updates.csv")[0]
    assert "(the ceiling)" in result.stdout


def test_participations_are_spread_from_the_first_to_the_last(run):
    keys = {"rounds": 9, "record": {"clients": [1], "participations": 3}}
    assert recorded(run(keys).folder) == [(1, 1), (5, 1), (9, 1)]


def test_the_first_and_last_participations_are_recorded(run):
    keys = {"rounds": 12, "server.clients_per_round": 3, "partition.clients": 8}
    everyone = recorded(run(keys | {"record.rounds": list(range(1, 13))}).folder)
    rounds = {client: [r for r, c in everyone if c == client] for _, client in everyone[:2]}
    wanted = {(end(own), client) for client, own in rounds.items() for end in (min, max)}
    assert recorded(run(keys | {"record": {"most_clients": 2, "last": True}}).folder) == sorted(
        wanted
    )


def test_an_attack_says_when_it_saw_more_than_secure_aggregation_shows(run):
    keys = {"rounds": 1, "data.train_size": 12, "partition.clients": 3}
    folder = run(keys | {"server.secure_aggregation": True, "record.truth": True}).folder
    for choice, is_more in (("--client=0", True), ("--sum", False)):
        for command in (["attack", "--iterations=1"], ["membership"]):
            printed = " ".join(invoke(*command, folder, choice).stdout.split())
            assert "honest but curious" in printed
            assert ("more than the run's server saw" in printed) == is_more


def test_a_table_with_named_sites_and_a_squeezed_logit_is_attacked(run):
    rows = [
        f"{n * n % 17},{'ab'[n % 2]},{'xy'[n % 3 > 0]},{'east' if n < 3 else 'west'}"
        for n in range(40)
    ]
    Path("t.csv").write_text("\n".join(["age,$kind$,ill,client", *rows]))
    keys = {"rounds": 1, "data": {"name": "table", "path": "t.csv", "target": "ill"}}
    keys |= {"partition.kind": "column", "record": {"clients": [0], "truth": True}}
    Path("net.py").write_text(
        "from torch import nn\n"
        "layers = nn.LazyLinear(16), nn.ReLU(), nn.Linear(16, 1), nn.Flatten(0)\n"
        "def net(): return nn.Sequential(*layers)\n"
        "def loss(out, y): return nn.functional.binary_cross_entropy_with_logits(out, y.float())"
    )
    folder = run(keys | {"model": {"name": "net.py:net", "loss": "net.py:loss"}}).folder
    result = attack(folder, options={"iterations": 20}, quiet=True)
    assert (result["site"], result["label_accuracy"]) == ("east", 1)
    assert "client 0 (east)" in result["findings"][0]
