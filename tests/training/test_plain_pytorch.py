"""Whatever the module, every back end that takes it gives the answer of `torch.optim`."""

from contextlib import suppress

import pytest
import torch
from awkward import PARTS, WIDTH, Layered, Lookup, linear
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import by_client
from torch import nn
from torch.nn import functional

import fedsim
from fedsim.training.backends import choice
from fedsim.training.graphs import rules

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:Full backward hook")

STEPS = 3
_random = torch.Generator().manual_seed(0)
INPUTS = [torch.randn(n, WIDTH, generator=_random, dtype=torch.float64) for n in (9, 5)]
LABELS = [inputs[:, :3].argmax(dim=1) for inputs in INPUTS]
OPTIMISERS = [
    {},
    {"weight_decay": 0.1},
    {"momentum": 0.8, "weight_decay": 0.05, "clip_norm": 0.5},
    {"optimizer": "adam", "weight_decay": 0.01},
]


def made(build):
    torch.manual_seed(0)
    return build().double()


def chain(*names):
    return lambda: nn.Sequential(linear(), *(PARTS[name]() for name in names), nn.Linear(WIDTH, 3))


def plain_round(build, options, loss=lambda module: functional.cross_entropy):
    """One round of FedAvg with a new module for each client, as a script would do it."""
    states = []
    for inputs, labels in zip(INPUTS, LABELS, strict=True):
        module, decay = made(build), options.get("weight_decay", 0)
        optimiser = torch.optim.SGD(module.parameters(), 0.2, options.get("momentum", 0))
        if options.get("optimizer") == "adam":
            optimiser = torch.optim.Adam(module.parameters(), 0.2)
        if "clip_norm" not in options:
            optimiser.param_groups[0]["weight_decay"] = decay
        for _ in range(STEPS):
            optimiser.zero_grad()
            loss(module)(module(inputs), labels).backward()
            if "clip_norm" in options:  # the decay is clipped with the rest
                for p in (p for p in module.parameters() if p.grad is not None):
                    p.grad = p.grad + decay * p.detach()
                nn.utils.clip_grad_norm_(module.parameters(), options["clip_norm"])
            optimiser.step()
        states.append(module.state_dict())
    first, second = states
    return {
        name: (9 * value + 5 * second[name]) / 14 if value.is_floating_point() else value
        for name, value in first.items()
    }


@pytest.fixture
def federated(run):
    def federated(module, options=None, keys=None, **arguments):
        client = {"batch_size": "full", "epochs": STEPS, "lr": 0.2} | (options or {})
        scenario = {"rounds": 1, "client": client, "partition": {"kind": "column"}}
        data = by_client(INPUTS, LABELS) | {"test": (INPUTS[0], LABELS[0])}
        return run(keys, scenario, model=module, data=data, **arguments)

    return federated


def assert_same(result, wanted):
    torch.testing.assert_close(result.model.state_dict(), wanted, rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", PARTS)
def test_each_awkward_part_trains_as_in_plain_pytorch(name, federated):
    module = made(chain(name))
    before = {key: value.clone() for key, value in module.state_dict().items()}
    assert_same(federated(module), plain_round(chain(name), {}))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in module.parameters())


@settings(max_examples=20)
@given(
    names=st.lists(st.sampled_from(list(PARTS)), min_size=1, max_size=3),
    options=st.sampled_from(OPTIMISERS),
)
def test_every_back_end_that_takes_a_module_agrees_with_torch_optim(names, options, federated):
    wanted, trained = plain_round(chain(*names), options), []
    for backend in ("loop", "vmap", "fused", "compiled"):
        with suppress(fedsim.InputError):
            result = federated(made(chain(*names)), options, {"runtime.backend": backend})
            trained.append(backend)
            assert_same(result, wanted)
    assert "loop" in trained


@pytest.mark.parametrize("options", OPTIMISERS[1:])
@pytest.mark.parametrize("name", ["NoGrad", "Experts"])
def test_a_parameter_without_a_gradient_is_passed_over(name, options, federated):
    assert_same(federated(made(chain(name)), options), plain_round(chain(name), options))


class Probe(Layered):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x):
        with torch.no_grad():
            x = self.layer(x)
        return self.head(x)


def test_layers_under_no_grad_are_not_trained(federated):
    result = federated(made(Probe), keys={"runtime.backend": "compiled"})
    assert_same(result, plain_round(Probe, {}))


def test_the_trial_catches_what_a_list_of_operations_lets_through(federated, monkeypatch):
    build = chain("ActivationHook")
    monkeypatch.setattr(
        choice, "EXACT_UNDER_VMAP", choice.EXACT_UNDER_VMAP | {"requires_grad", "register_hook"}
    )
    with pytest.raises(fedsim.InputError, match=r"differs from plain PyTorch in .* '0.weight'"):
        federated(made(build), keys={"runtime.backend": "vmap"})
    assert_same(federated(made(build)), plain_round(build, {}))


@pytest.mark.parametrize("backend", ["compiled", "fused"])
def test_the_trial_catches_a_wrong_rule(backend, federated, monkeypatch):
    def build():
        return nn.Sequential(linear(), nn.Tanh(), nn.Linear(WIDTH, 3))

    monkeypatch.setitem(rules.RULES, "tanh", rules.RULES["sin"])
    with pytest.raises(fedsim.InputError, match="differs from plain PyTorch"):
        federated(made(build), keys={"runtime.backend": backend})
    assert_same(federated(made(build)), plain_round(build, {}))


@pytest.mark.parametrize(
    "name", ["embedding {'padding_idx': 0}", "FunctionalLookup", "NoGrad", "ByBatchSize", "tied"]
)
def test_what_vmap_does_exactly_stays_batched(name, federated):
    result = federated(made(chain(name)), keys={"runtime.backend": "vmap"})
    assert_same(result, plain_round(chain(name), {}))


def test_a_layer_of_zeros_hides_nothing_from_the_probes(federated):
    def build():
        module = chain("Centring", "OnlyInTraining")()
        nn.init.zeros_(module[-1].weight)
        return module

    assert_same(federated(made(build)), plain_round(build, {}))


def test_sparse_gradients_and_rows_of_bounded_norm(federated):
    def build():
        return nn.Sequential(Lookup(sparse=True), Lookup(max_norm=0.5), nn.Linear(WIDTH, 3))

    result = federated(made(build))
    assert_same(result, plain_round(build, {}))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripted_code_is_not_batched_unseen(federated):
    def build():
        return nn.Sequential(linear(), torch.jit.script(PARTS["dense"]()), nn.Linear(WIDTH, 3))

    def mean_loss(outputs, targets):
        return functional.cross_entropy(outputs, targets)

    scripted = torch.jit.script(mean_loss)

    assert_same(federated(made(build)), plain_round(build, {}))
    with pytest.raises(fedsim.InputError, match="compiled code"):
        federated(made(chain()), keys={"runtime.backend": "vmap"}, loss=lambda *a: 1 * scripted(*a))


def pretrained():
    return nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 3)).eval()


def with_new_head(frozen):
    module = pretrained().requires_grad_(not frozen)
    module[2] = nn.Linear(WIDTH, 3)
    return module


@pytest.mark.parametrize(
    ("build", "batches"),
    [
        (pretrained, STEPS),
        (lambda: nn.Sequential(pretrained()), STEPS),
        (lambda: with_new_head(frozen=False), STEPS),
        (lambda: with_new_head(frozen=True), 0),
        (lambda: nn.Sequential(pretrained(), nn.Linear(3, 3)), 0),
    ],
    ids=["whole", "wrapped", "new head", "frozen under a new head", "a part"],
)
def test_only_a_part_stays_in_evaluation_mode(build, batches, federated):
    (norm,) = (m for m in federated(made(build)).model.modules() if type(m) is nn.BatchNorm1d)
    assert norm.num_batches_tracked == batches


def test_the_summary_names_the_parts_in_evaluation_mode(capsys):
    model = nn.Sequential(linear(), nn.Dropout().eval(), nn.Linear(WIDTH, 3))
    fedsim.run({"rounds": 1, "partition": {"clients": 2}}, model=model, data=(INPUTS[0], LABELS[0]))
    assert "1 will stay in evaluation mode" in capsys.readouterr().err


def test_state_outside_buffers_starts_afresh_for_each_client_with_a_notice(federated, caplog):
    class WarmUp(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += self.training
            return super().forward(x) * self.calls

    assert_same(federated(made(lambda: WarmUp(4, 3))), plain_round(lambda: WarmUp(4, 3), {}))
    assert "'calls' changes with every call" in caplog.text


def test_a_module_that_stores_tensors_elsewhere_trains_on_one_thread(federated):
    stored = {}

    def build():
        module = chain("dense")()
        module[1].register_forward_hook(lambda _, __, output: stored.update(features=output))
        return module

    def loss(outputs, targets):
        return functional.cross_entropy(outputs, targets) + stored["features"].square().mean()

    assert_same(federated(made(build), loss=loss), plain_round(build, {}, lambda _: loss))
    with pytest.raises(fedsim.InputError, match="stores tensors"):
        federated(made(build), keys={"runtime.backend": "vmap"}, loss=loss)


def with_lasso(module):
    return lambda outputs, targets: (
        functional.cross_entropy(outputs, targets) + 0.1 * module[0].weight.abs().sum()
    )


@pytest.mark.parametrize("through", ["closure", "global"])
def test_a_loss_that_refers_to_the_model_sees_each_clients_weights(through, federated):
    scope = {"functional": functional, "module": (module := made(chain("dense")))}
    source = "lambda o, t: functional.cross_entropy(o, t) + 0.1 * module[0].weight.abs().sum()"
    loss = with_lasso(module) if through == "closure" else eval(source, scope)
    assert_same(federated(module, loss=loss), plain_round(chain("dense"), {}, with_lasso))
    assert module[0].weight.grad is None


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, outputs, targets):
        return functional.cross_entropy(self.scale * outputs, targets)


def test_the_parameters_of_a_loss_are_trained_saved_and_resumed(federated):
    def joined():
        both = chain("dense")()
        both.register_parameter("scale", nn.Parameter(torch.ones(())))
        return both

    def loss(module):
        return lambda outputs, targets: functional.cross_entropy(module.scale * outputs, targets)

    wanted, module = plain_round(joined, {}, loss), made(chain("dense"))
    result = federated(module, loss=Tempered())
    saved = load_file(result.folder / "loss.safetensors")
    torch.testing.assert_close(saved, {"scale": wanted.pop("scale")})
    assert_same(result, wanted)

    keys = {"rounds": 2, "strategy.name": "fedadmm"}
    whole = federated(module, keys=keys, loss=Tempered())
    stopped = federated(module, keys=keys, loss=(other := Tempered()), stop_after=1)
    nn.init.constant_(other.scale, 7)  # the run has its own start
    data = by_client(INPUTS, LABELS) | {"test": (INPUTS[0], LABELS[0])}
    resumed = fedsim.resume(stopped.folder, model=module, data=data, loss=other, quiet=True)
    assert_same(resumed, whole.model.state_dict())


def test_a_parameter_that_belongs_to_nothing_is_refused(federated):
    scale = nn.Parameter(torch.ones(()))
    with pytest.raises(fedsim.InputError, match="a parameter that neither holds"):
        federated(made(chain()), loss=lambda o, t: functional.cross_entropy(scale * o, t))
    assert scale.grad is None


def test_a_module_survives_the_pickling_that_takes_it_to_ray():
    cloudpickle = pytest.importorskip("ray.cloudpickle")
    from fedsim.training.module_with_loss import ModuleWithLoss
    from fedsim.training.tasks import Classification

    module = made(chain("parameter_hook", "Lambda"))
    copied = ModuleWithLoss(module, Classification(with_lasso(module))).copy()
    shipped = cloudpickle.loads(cloudpickle.dumps(copied)).copy()
    shipped(INPUTS[0], LABELS[0]).backward()
    with_lasso(module)(module(INPUTS[0]), LABELS[0]).backward()
    gradients = [[p.grad for p in own.parameters()] for own in (shipped, module)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_second_descent_has_buffers_of_its_own(federated):
    from fedsim.strategies.fedavg import FedAvg

    class Personal(FedAvg):
        def train(self, cohort, z):
            update = super().train(cohort, z)
            cohort.descend(2 * z)
            return update

    result = federated(made(chain("batch_norm")), strategy=Personal())
    assert_same(result, plain_round(chain("batch_norm"), {}))


@pytest.mark.cpu
def test_a_network_inside_a_loss_stays_in_evaluation_mode_and_untrained(federated):
    class Perceptual(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()).eval()

        def forward(self, outputs, targets):
            return functional.cross_entropy(outputs, targets) + self.net(outputs).square().mean()

    fixed, held = made(Perceptual), made(Perceptual)
    wanted = plain_round(chain(), {}, lambda _: fixed)
    for loss in (held, lambda *batch: held(*batch)):
        assert_same(federated(made(chain()), loss=loss), wanted)


@pytest.mark.parametrize("holder", ["loss module", "shared with the model", "holds the model"])
def test_a_callback_can_anneal_a_coefficient_of_the_loss(holder, federated, tmp_path):
    class Study(nn.Module if holder == "loss module" else object):
        def forward(self, outputs, targets):
            return functional.cross_entropy(outputs, targets) + self.beta * outputs.square().mean()

    def run(module, study, loss):
        def anneal(row):
            study.beta = row["round"] % 2

        anneal({"round": 0})
        return federated(module, keys={"rounds": 3}, loss=loss, callback=anneal)

    apart, study, module = Study(), Study(), made(chain())
    wanted = run(made(chain()), apart, lambda *batch: apart.forward(*batch))
    with (tmp_path / "log").open("w") as log:
        if holder == "shared with the model":
            module.settings = study
        else:
            study.log, study.model = log, module
        found = run(module, study, study if holder == "loss module" else study.forward)
    assert_same(found, wanted.model.state_dict())
    assert found.summary["test_loss"] == pytest.approx(wanted.summary["test_loss"])
    assert found.metrics[1]["local_loss"] > found.metrics[2]["local_loss"]


def test_a_loss_whose_method_names_the_original_model_is_refused(federated):
    module = made(chain())

    class Reading:
        def __call__(self, outputs, targets):
            return functional.cross_entropy(outputs, targets) * len(module)

    with pytest.raises(fedsim.InputError, match=r"Reading\.__call__ names the model"):
        federated(module, loss=Reading())
