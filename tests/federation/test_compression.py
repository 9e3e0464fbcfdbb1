import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import OWN_CLIENTS, assert_agree, assert_identical, checkpoint, on_quadratic, weights

import fedsim
from fedsim.federation.stages.compression.codecs import Quantize, TopK

TOP = {"compression.kind": "top-k"}


def sent(codec, rows):
    return codec.decode(codec.encode(rows, lambda: torch.rand_like(rows)), rows[0])


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_quantisation_is_unbiased_and_has_the_variance_of_a_coin(bits):
    torch.manual_seed(0)
    x = torch.tensor([1.0, -0.3, 0.0, 0.65], dtype=torch.float64)
    draws, step = sent(Quantize(bits=bits), x.repeat(40_000, 1)), 1 / (2 ** (bits - 1) - 1)
    up = x / step - (x / step).floor()
    torch.testing.assert_close(draws.mean(dim=0), x, rtol=0, atol=0.01 * step)
    torch.testing.assert_close(draws.var(dim=0), step**2 * up * (1 - up), rtol=0.03, atol=1e-12)


def test_top_k_keeps_the_largest_of_each_client():
    rows = torch.tensor([[1.0, -5, 2, 4], [0, 3, -2, 1]])
    assert sent(TopK(fraction=0.5), rows).tolist() == [[0, -5, 0, 4], [0, 3, -2, 0]]


@settings(max_examples=40)
@given(
    st.one_of(
        st.builds(Quantize, bits=st.integers(2, 8)), st.builds(TopK, fraction=st.floats(0.001, 1))
    ),
    st.integers(1, 1500),
)
def test_the_wire_carries_the_code_in_the_bytes_that_are_counted(codec, length):
    torch.manual_seed(length)
    rows = torch.randn(1, length)
    code = codec.encode(rows, lambda: torch.rand_like(rows))
    wire = codec.to_wire(code)
    assert sum(part.nbytes for part in wire.values()) == codec.size(rows[0])
    decoded = codec.decode(codec.from_wire(wire, rows[0]), rows[0])
    assert torch.equal(decoded, codec.decode(code, rows[0]))


@pytest.mark.cpu
def test_error_feedback_follows_its_equations(run):
    curvatures, lr = torch.tensor([1.0, 3.0], dtype=torch.float64), 0.2
    x, residual = torch.zeros(2, dtype=torch.float64), 0
    for _ in range(7):
        wanted = -lr * curvatures * (x - 1) + residual
        step = torch.where(wanted.abs() == wanted.abs().max(), wanted, 0)
        x, residual = x + step, wanted - step

    def loss(outputs, targets):
        return (curvatures * (outputs - targets).square()).sum(dim=1).mean() / 2

    model = torch.nn.Linear(1, 2, bias=False).double()
    torch.nn.init.zeros_(model.weight)
    data = {"train": (torch.ones(1, 1), torch.ones(1, 2)), "client": [0]}
    keys = OWN_CLIENTS | TOP | {"rounds": 7, "client.lr": lr, "compression.fraction": 0.5}
    result = run(keys, model=model, data=data, loss=loss)
    torch.testing.assert_close(result.model.weight[:, 0].detach(), x)
    torch.testing.assert_close(
        checkpoint(result.folder)["client/fedsim.residual.delta"][0], residual
    )


@pytest.mark.parametrize("name", ["fedavg", "scaffold", "fedadmm-insa", "isgd", "flwr:FedMedian"])
def test_keeping_everything_changes_nothing(name, run):
    keys = {"rounds": 3, "strategy.name": name, "server.clients_per_round": 5}
    assert_agree(run(keys | TOP | {"compression.fraction": 1}).folder, run(keys).folder, 1e-5)


@pytest.mark.parametrize("name", [pytest.param("scaffold", marks=pytest.mark.slow), "fedadmm"])
def test_with_feedback_running_sums_still_lead_to_the_optimum(name, run):
    keys = on_quadratic(400, 0.1, centres=[0.0, 3.0, 9.0]) | TOP | {"compression.fraction": 0.5}
    result = run(keys | {"strategy.name": name, "client.epochs": 2})
    assert result.model.x.tolist() == pytest.approx([4, 4], abs=1e-3)


@pytest.mark.parametrize("name", ["scaffold", "fedadmm", "fedadmm-cohort", "feddyn"])
def test_quantised_sums_of_the_clients_state_lead_to_the_optimum_by_default(name, run):
    keys = on_quadratic(150, 0.1, centres=[0.0, 3.0, 9.0], condition=3) | {"compression.bits": 2}
    result = run(keys | {"strategy.name": name, "client.epochs": 5})
    assert result.model.x.tolist() == pytest.approx([4, 4], abs=1e-3)


def test_a_strategy_without_such_sums_keeps_no_residual_of_quantisation(run):
    folder = run(on_quadratic(1, 0.1) | {"compression.bits": 4}).folder
    assert not [name for name in checkpoint(folder) if "residual" in name]


@pytest.mark.parametrize(
    ("keys", "up", "down"),
    [
        ({}, 4 * 4810, 4 * 4810),
        ({"strategy.name": "scaffold"}, 8 * 4810, 8 * 4810),
        (TOP, 8 * 481, 4 * 4810),
        ({"compression.bits": 4}, 4810 // 2 + 4 * math.ceil(4810 / 512), 4 * 4810),
    ],
)
def test_bytes_are_counted_for_each_client(keys, up, down, run):
    summary = run(keys | {"rounds": 2, "server.clients_per_round": 3}).summary
    assert (summary["bytes_up"], summary["bytes_down"]) == (6 * up, 6 * down)


@pytest.mark.parametrize("keys", [TOP, {"compression.bits": 4}])
def test_a_compressed_run_learns_and_resumes_to_the_same_bits(keys, run):
    keys = keys | {"rounds": 16, "server.clients_per_round": 6}
    whole, part = run(keys), run(keys, stop_after=5)
    fedsim.resume(part.folder, quiet=True)
    assert_identical(whole.folder, part.folder)
    assert whole.summary["test_accuracy"] > 0.9


def test_the_recorded_update_is_the_compressed_one_that_the_server_got(run):
    keys = TOP | {"rounds": 1, "server.cohorts": [[2]], "record.clients": [2]}
    folder = run(keys).folder
    update = load_file(folder / "updates/round-1-client-2.safetensors")
    assert (update["end"] - update["start"]).count_nonzero() == 481
    final = weights(folder)
    flat = torch.cat(
        [final[f"{k}.{part}"].flatten() for k in (1, 3) for part in ("weight", "bias")]
    )
    torch.testing.assert_close(flat, update["end"])


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"privacy.noise_multiplier": 1.0}, 'noise_at = "client"'),
        ({"strategy.name": "fedadmm", "record.clients": [0]}, r"Remove \[compression\], or"),
    ],
)
def test_what_compression_would_make_unsound_is_refused(keys, remedy, run):
    with pytest.raises(fedsim.InputError, match=remedy):
        run(TOP | keys)
