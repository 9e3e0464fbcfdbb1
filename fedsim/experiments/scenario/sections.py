"""The sections of a scenario, and the classes that their names stand for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from pydantic import Field

from fedsim.core import user_code
from fedsim.core.errors import InputError, blame_input, suggest
from fedsim.core.options import FunctionOptions, NamedOptions, Options
from fedsim.data import feature_skew, partitions
from fedsim.data.coresets import settings as selection
from fedsim.data.flower_partitions import FlowerPartition
from fedsim.data.sources import (
    analytic,
    cifar,
    clouds,
    digits,
    folder,
    function,
    huggingface,
    leaf,
    mnist,
    npz,
    rastrigin,
    synthetic,
    table,
    text,
    torchvision,
    toy,
)
from fedsim.experiments.scenario.sweep import SweepSettings
from fedsim.federation.flower import strategies as flower_strategies
from fedsim.federation.schedulers.devices import SimulatedDevices
from fedsim.federation.settings import ServerSettings
from fedsim.federation.stages.adversary import backdoor, byzantine, colluding
from fedsim.federation.stages.compression.codecs import CODECS
from fedsim.federation.stages.privacy.settings import PrivacySettings
from fedsim.federation.stages.recording.settings import RecordSettings
from fedsim.federation.strategy import Strategy
from fedsim.models import (
    convolutional,
    dense,
    flow,
    hardmax,
    neural_ode,
    point,
    recurrent,
    resnet,
    transformer,
)
from fedsim.models.constructions import models as controls
from fedsim.models.pretrained.huggingface import HuggingFace
from fedsim.models.pretrained.vision import Timm, Torchvision
from fedsim.models.source import ModelFunction
from fedsim.runtimes.local import LocalRuntime
from fedsim.runtimes.ray.runtime import RayRuntime
from fedsim.runtimes.superlink.runtime import ProcessRuntime
from fedsim.training.settings import ClientSettings


class Top(Options):
    """The keys before the first section."""

    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the split, the initial weights, the cohorts and the batches."""
    rounds: int = Field(30, ge=0, le=10**8)
    """How many rounds to run. With 0 the initial model is evaluated and saved."""


@dataclass(frozen=True)
class Family:
    """A section in which one key, the selector, chooses the class that has the other options."""

    section: str
    title: str
    selector: str
    default: str
    builtin: Mapping[str, type[Options]] = field(default_factory=dict)
    functions: type[FunctionOptions] | None = None
    """Serves "file.py:function", if the section takes one."""
    plugin_base: type[Options] | None = None
    """The base of the classes that come from "file.py:Class" or from entry points."""
    entry_point_group: str = ""
    prefixed: Mapping[str, type[NamedOptions]] = field(default_factory=dict)
    """Each serves "prefix:NAME"."""

    @property
    def key(self) -> str:
        return f"{self.section}.{self.selector}"

    def names(self) -> list[str]:
        installed = sorted(self._installed())
        return [*self.builtin, *installed, *(f"{prefix}:NAME" for prefix in self.prefixed)]

    def resolve(self, name: str) -> type[Options]:
        if name in self.builtin:
            return self.builtin[name]
        if user_code.is_reference(name) and self.functions is not None:
            return self.functions.wrapping(user_code.load(name, self.key))
        if user_code.is_reference(name) and self.plugin_base is not None:
            return self._plugin(name, user_code.load(name, self.key))
        prefix, _, rest = name.partition(":")
        if prefix in self.prefixed and rest:
            return self.prefixed[prefix].named(rest)
        if (entry := self._installed().get(name)) is not None:
            with blame_input(f"{self.key}: loading '{name}' failed", "Reinstall its package."):
                return self._plugin(name, user_code.load_installed(entry))
        if name.endswith(".py") and (self.functions or self.plugin_base):
            raise InputError(f'{self.key}: say what to take from the file, as "{name}:NAME".')
        raise InputError(f"{self.key}: '{name}' is not known. {suggest(name, self.names())}")

    def name_of(self, cls: type[Options]) -> str | None:
        """The name under which exactly this class is installed, if any."""
        entries = self._installed().values()
        return next(
            (e.name for e in entries if e.value == f"{cls.__module__}:{cls.__name__}"), None
        )

    def _installed(self) -> dict[str, EntryPoint]:
        """Another package keeps its name if a later release of fedsim takes that too."""
        entries = entry_points(group=self.entry_point_group)
        return {e.name: e for e in sorted(entries, key=lambda e: not e.value.startswith("fedsim."))}

    def _plugin(self, name: str, found: Any) -> type[Options]:
        assert self.plugin_base is not None
        base = f"fedsim.{self.plugin_base.__name__}"
        if not (isinstance(found, type) and issubclass(found, self.plugin_base)):
            raise InputError(
                f"{self.key}: '{name}' is not a subclass of {base}. Derive it from that."
            )
        if missing := sorted(found.__abstractmethods__):
            raise InputError(f"{self.key}: '{name}' lacks {' and '.join(missing)}. Define it.")
        return found


class StrategyFamily(Family):
    """Also takes Flower's strategies: its own as "flwr:Name", and a user's like any other class."""

    def resolve(self, name: str) -> type[Options]:
        if name.startswith(flower_strategies.PREFIX):
            return flower_strategies.bundled(name)
        return super().resolve(name)

    def _plugin(self, name: str, found: Any) -> type[Options]:
        return flower_strategies.adapted(found) or super()._plugin(name, found)


DATA = Family(
    "data",
    "Data sets",
    "name",
    "digits",
    {
        "digits": digits.Digits,
        "mnist": mnist.Mnist,
        "fashion-mnist": mnist.FashionMnist,
        "cifar10": cifar.Cifar10,
        "folder": folder.ImageFolder,
        "table": table.CsvTable,
        "npz": npz.Npz,
        "leaf": leaf.Leaf,
        "imdb": text.Imdb,
        "text": text.TextTable,
        "synthetic": synthetic.Synthetic,
        "moons": toy.Moons,
        "circles": toy.Circles,
        "spirals": toy.Spirals,
        "rastrigin": rastrigin.Rastrigin,
        "point-clouds": clouds.PointClouds,
        "quadratic": analytic.Quadratic,
        "least-squares": analytic.LeastSquares,
        "muller-brown": analytic.MullerBrown,
    },
    functions=function.DataFunction,
    prefixed={"hf": huggingface.HuggingFaceData, "torchvision": torchvision.TorchvisionData},
)
PARTITION = Family(
    "partition",
    "Partitions",
    "kind",
    "iid",
    {
        "iid": partitions.Iid,
        "shards": partitions.Shards,
        "dirichlet": partitions.Dirichlet,
        "quantity": partitions.Quantity,
        "rotation": feature_skew.Rotation,
        "noise": feature_skew.Noise,
        "counts": partitions.Counts,
        "column": partitions.Column,
    },
    prefixed={"flwr": FlowerPartition},
)
SELECTION = Family(
    "selection",
    "Selections of few points",
    "kind",
    "all",
    {
        "all": selection.Selection,
        "random": selection.Random,
        "grid": selection.Grid,
        "curvature": selection.Curvature,
        "mesh": selection.Mesh,
    },
)
MODEL = Family(
    "model",
    "Models",
    "name",
    "mlp",
    {
        "linear": dense.Linear,
        "mlp": dense.Mlp,
        "lenet": convolutional.LeNet,
        "cnn": convolutional.Cnn,
        "resnet": resnet.ResNet,
        "neural-ode": neural_ode.NeuralOde,
        "flow": flow.Flow,
        "lstm": recurrent.Lstm,
        "transformer": transformer.Transformer,
        "hardmax-transformer": hardmax.HardmaxTransformer,
        "simultaneous-control": controls.SimultaneousControl,
        "cluster-classifier": controls.ClusterClassifier,
        "width-2-classifier": controls.WidthTwoClassifier,
        "point": point.Point,
    },
    functions=ModelFunction,
    prefixed={"hf": HuggingFace, "timm": Timm, "torchvision": Torchvision},
)
STRATEGY = StrategyFamily(
    "strategy",
    "Strategies",
    "name",
    "fedavg",
    plugin_base=Strategy,
    entry_point_group="fedsim.strategies",
)
RUNTIME = Family(
    "runtime",
    "Runtimes",
    "kind",
    "local",
    {"local": LocalRuntime, "ray": RayRuntime, "processes": ProcessRuntime},
)

ADVERSARY = Family(
    "adversary",
    "Adversaries",
    "kind",
    "none",
    {
        "none": byzantine.Adversary,
        "label-flip": byzantine.LabelFlip,
        "sign-flip": byzantine.SignFlip,
        "noise": byzantine.Noise,
        "alie": colluding.Alie,
        "ipm": colluding.Ipm,
        "backdoor": backdoor.Backdoor,
    },
)
COMPRESSION = Family("compression", "Compression", "kind", "quantize", CODECS)

PLUGIN_SECTIONS = {
    entry.name: user_code.load_installed(entry) for entry in entry_points(group="fedsim.sections")
}
SECTIONS: dict[str, Family | type[Options]] = {
    "data": DATA,
    "partition": PARTITION,
    "selection": SELECTION,
    "model": MODEL,
    "client": ClientSettings,
    "server": ServerSettings,
    "strategy": STRATEGY,
    **PLUGIN_SECTIONS,
    "devices": SimulatedDevices,
    "compression": COMPRESSION,
    "adversary": ADVERSARY,
    "privacy": PrivacySettings,
    "record": RecordSettings,
    "runtime": RUNTIME,
    "sweep": SweepSettings,
}
OPTIONAL_SECTIONS = ("devices", "compression", "privacy", "record", *PLUGIN_SECTIONS)
FAMILIES = [section for section in SECTIONS.values() if isinstance(section, Family)]
