import pytest
from support import on_quadratic, own_points

from fedsim import InputError

ALONE = {"strategy.name": "local-only", "adversary.clients": [1]}


def test_a_sign_flipper_sends_its_step_reversed_and_scaled(run):
    keys = on_quadratic(1, 0.5, 3, dimension=1) | {"adversary.kind": "sign-flip"}
    points = own_points(run(keys | ALONE | {"adversary.scale": 10}))
    assert points[:, 0].tolist() == [0.5, -5, 0.5]


def test_a_noisy_client_adds_noise_of_the_given_deviation(run):
    keys = on_quadratic(1, 0.5, 2, dimension=10_000) | {"adversary.kind": "noise"}
    honest, noisy = own_points(run(keys | ALONE | {"adversary.scale": 3}))
    assert honest.unique().tolist() == [0.5]
    assert (noisy.mean().item(), noisy.std().item()) == pytest.approx((0.5, 3), abs=0.1)


def test_label_flippers_teach_the_wrong_classes(run):
    keys = {"adversary.kind": "label-flip", "adversary.clients": 10, "rounds": 10}
    summary = run(keys | {"server.evaluate_clients": True}).summary
    assert summary["train_accuracy"] > 0.85
    assert summary["test_accuracy"] < 0.05


@pytest.mark.parametrize("clients", [11, [10]])
def test_clients_that_do_not_exist_are_refused(clients, run):
    with pytest.raises(InputError, match="there are 10 clients"):
        run({"adversary.kind": "noise", "adversary.clients": clients})
