import pytest
import torch

from fedsim import InputError


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_a_run_leaves_the_users_choice_of_precision(precision, run, request):
    cudnn, during = torch.backends.cudnn, []
    request.addfinalizer(lambda: setattr(cudnn.conv, "fp32_precision", "tf32"))
    cudnn.conv.fp32_precision = precision
    run({"rounds": 1}, callback=lambda _: during.append((cudnn.allow_tf32, cudnn.deterministic)))
    assert during == [(False, True)]
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == (precision, "tf32")
    assert not cudnn.deterministic


def test_endless_epochs_are_refused(run):
    with pytest.raises(InputError, match=r"client\.epochs.*never end"):
        run({"client.epochs": 1e30})
