"""A checked scenario."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, get_args

import tomli_w
from pydantic import ValidationError
from torch import nn

from fedsim.core import user_code
from fedsim.core.errors import InputError, blame_input
from fedsim.core.options import Options
from fedsim.core.randomness import seeded
from fedsim.data.coresets.settings import Selection
from fedsim.data.partitions import Partition
from fedsim.data.source import DataSource, Wanted
from fedsim.experiments.scenario import validation_messages
from fedsim.experiments.scenario.draft import FLOWER_APP, Draft
from fedsim.experiments.scenario.sections import (
    OPTIONAL_SECTIONS,
    PLUGIN_SECTIONS,
    SECTIONS,
    Family,
    Top,
)
from fedsim.experiments.scenario.sweep import SweepSettings
from fedsim.experiments.scenario.unused import scenario_notices
from fedsim.federation.schedulers.devices import SimulatedDevices
from fedsim.federation.settings import ServerSettings
from fedsim.federation.stages.adversary.byzantine import Adversary
from fedsim.federation.stages.compression.codecs import Codec
from fedsim.federation.stages.privacy.settings import PrivacySettings
from fedsim.federation.stages.recording.settings import RecordSettings
from fedsim.federation.strategy import Strategy
from fedsim.models.source import ModelSource
from fedsim.runtimes.runtime import Runtime
from fedsim.training.settings import ClientSettings
from fedsim.training.tasks import Loss

_Section = TypeVar("_Section", bound=Options)


@dataclass(frozen=True)
class Scenario:
    name: str
    seed: int
    rounds: int
    data: DataSource
    partition: Partition
    selection: Selection
    model: ModelSource
    client: ClientSettings
    server: ServerSettings
    strategy: Strategy
    devices: SimulatedDevices | None
    compression: Codec | None
    adversary: Adversary
    privacy: PrivacySettings | None
    record: RecordSettings | None
    runtime: Runtime
    sweep: SweepSettings
    plugins: dict[str, Options]
    """The sections present that other packages define."""
    loss: Loss | None
    """The user's own loss, if there is one."""
    document: dict[str, Any]
    """The same as TOML values, with every default filled in and every path absolute."""
    unused: dict[str, str]
    """The notice for each key that was set and has no effect."""

    def wanted_of_data(self) -> Wanted:
        wanted = self.partition.wanted(self.seed)
        has_own_loss = self.loss is not None or self.model.loss is not None
        return replace(
            wanted,
            tokenizer=self.model.tokenizer(),
            model_classes=self.model.classes(),
            has_own_loss=has_own_loss,
        )

    @property
    def sections(self) -> dict[str, Options]:
        """Those that are present, by name."""
        found = {name: self.plugins.get(name) or getattr(self, name, None) for name in SECTIONS}
        return {name: section for name, section in found.items() if section is not None}

    def keys_at_default(self) -> set[str]:
        """The dotted keys that could be left out without changing the scenario."""
        return {
            f"{name}.{option}"
            for name, section in self.sections.items()
            for option, field in type(section).model_fields.items()
            if getattr(section, option) == field.get_default(call_default_factory=True)
            and option not in self.data.defaults.get(name, {})
        }

    @property
    def label(self) -> str:
        """The method, model and data in a few words."""
        strategy, model, data = (
            Path(self.document[section]["name"]).name for section in ("strategy", "model", "data")
        )
        return f"{strategy}, {model} on {data}" if self.rounds else f"{model} on {data}"


def check_scenario(draft: Draft, live: dict[str, Any]) -> Scenario:
    """`live` holds objects from Python that stand in for `data`, `model`, `strategy` or `loss`."""
    if FLOWER_APP in draft.values:
        raise InputError(
            f"{draft.name} is a Flower app, which only `fedsim run` takes, and without --dry-run. "
            "For anything else, write it as a scenario."
        )
    for key, value in draft.values.items():
        validation_messages.check_top_level(key, value)
    if "loss" in live:
        draft.override("model.loss", user_code.live_name(live["loss"]))
    top = validate_section(
        Top, "", {k: v for k, v in draft.values.items() if k not in SECTIONS}, draft
    )
    document = _dump(top)
    sections: dict[str, Any] = {}
    for name, kind in SECTIONS.items():
        defaults = sections["data"].defaults.get(name, {}) if sections else {}
        given = defaults | draft.values.get(name, {})
        if name in OPTIONAL_SECTIONS and name not in draft.values:
            sections[name] = None
        elif isinstance(kind, Family):
            chosen, sections[name] = _choose(kind, given, draft, live.get(name))
            document[name] = {kind.selector: chosen, **_dump(sections[name])}
        else:
            sections[name] = validate_section(kind, name, given, draft)
            document[name] = _dump(sections[name])
    unused = scenario_notices(sections)
    for notice in unused.values():
        draft.mention(notice)
    del document["sweep"]  # a run is one cell of it
    sections["client"] = _with_listed_schedule(sections["client"], top)
    plugins = {name: sections.pop(name) for name in PLUGIN_SECTIONS}
    sections["plugins"] = {name: found for name, found in plugins.items() if found is not None}
    with seeded(top.seed, "loss"):  # it may have parameters
        loss = _user_loss(sections["model"].loss, live)
    return Scenario(
        draft.name, top.seed, top.rounds, loss=loss, document=document, unused=unused, **sections
    )


def _choose(family: Family, given: dict[str, Any], draft: Draft, live: Any) -> tuple[str, Options]:
    name = given.pop(family.selector, family.default)
    if not isinstance(name, str):
        raise InputError(f'{family.key}: should be a name in quotes, such as "{family.default}".')
    if isinstance(live, Options):
        name = family.name_of(type(live)) or user_code.live_name(live)
        return name, _with_overrides(live, family, given, draft)
    if live is not None:
        assert family.functions is not None
        builds = family.section == "model" and not isinstance(live, nn.Module)
        name = user_code.live_name(live)
        cls = family.functions.wrapping(live if builds else _returning(live))
        given = _still_apply(cls, family, name, given, draft)
        return name, validate_section(cls, family.section, given, draft)
    _refuse_if_live(name, family.key, family.section)
    if user_code.is_reference(name):
        name = user_code.anchor(name, draft.folder_for(family.key))
    name = user_code.anchor_local_copy(name, draft.folder_for(family.key))
    chosen = family.resolve(name)
    if draft.is_overridden(family.key):
        given = _still_apply(chosen, family, name, given, draft)
    return name, validate_section(chosen, family.section, given, draft)


def _with_overrides(live: Options, family: Family, given: dict[str, Any], draft: Draft) -> Options:
    """A live object's options win over the file's, and overrides win over both."""
    changes = {k: v for k, v in given.items() if draft.is_overridden(f"{family.section}.{k}")}
    return (
        validate_section(type(live), family.section, dict(live) | changes, draft)
        if changes
        else live
    )


def _returning(value: Any) -> Callable[[], Any]:
    return lambda: value


def _still_apply(
    cls: type[Options], family: Family, name: str, given: dict[str, Any], draft: Draft
) -> dict[str, Any]:
    """Drop what the file set for another choice. An override is kept, to be refused if wrong."""
    dropped = [
        key
        for key in given
        if key not in cls.option_names() and not draft.is_overridden(f"{family.section}.{key}")
    ]
    if dropped:
        keys = ", ".join(f"{family.section}.{key}" for key in dropped)
        draft.mention(f"Dropped {keys}, which '{name}' does not take.")
    return {key: value for key, value in given.items() if key not in dropped}


def validate_section(
    cls: type[_Section], section: str, given: dict[str, Any], draft: Draft
) -> _Section:
    values = {}
    for option, value in given.items():
        key = f"{section}.{option}".lstrip(".")
        if not cls.accepts(option):
            raise validation_messages.unknown_key(section, option, cls)
        if user_code.is_reference(value):
            value = user_code.anchor(value, draft.folder_for(key))
        elif isinstance(value, str | int) and _takes_path(cls, option):
            value = str(user_code.anchor_path(str(value), draft.folder_for(key)))
        values[option] = value
    try:
        return cls(**values)
    except ValidationError as error:
        raise validation_messages.invalid_value(section, cls, error) from error


def _takes_path(cls: type[Options], option: str) -> bool:
    if option not in cls.model_fields:
        return option == "path"  # an argument of the user's function
    annotation = cls.model_fields[option].annotation
    return Path in (annotation, *get_args(annotation))


def _dump(options: Options) -> dict[str, Any]:
    with blame_input("An option cannot be saved with the run", "Use numbers, text and lists."):
        values = options.model_dump(mode="json", exclude_none=True)
        tomli_w.dumps(values)
    return values


def _with_listed_schedule(client: ClientSettings, top: Top) -> ClientSettings:
    """The user's function is called now for every round, so that no node has to run it."""
    if not user_code.is_reference(client.lr_schedule):
        return client
    function = user_code.load(str(client.lr_schedule), "client.lr_schedule")
    remedy = "Let it take (round, rounds), with rounds from 1, and return a factor above 0."
    rounds = max(top.rounds, 1)
    with seeded(top.seed, "schedule"), blame_input("client.lr_schedule: it failed", remedy):
        factors = tuple(float(function(round, rounds)) for round in range(1, rounds + 1))
    for round, factor in enumerate(factors, start=1):
        if not 0 < factor < math.inf:
            raise InputError(f"client.lr_schedule: it gives {factor:g} in round {round}. {remedy}")
    return client.model_copy(update={"lr_schedule": factors})


def _user_loss(name: str | None, live: dict[str, Any]) -> Loss | None:
    loss: Loss | None = live.get("loss")
    if loss is None and name is not None:
        _refuse_if_live(name, "model.loss", "loss")
        if user_code.is_reference(name):
            found = user_code.load(name, "model.loss")
            with blame_input("model.loss: the class failed", "Let it take no arguments."):
                loss = found() if isinstance(found, type) else found
    return loss


def _refuse_if_live(name: str, key: str, argument: str) -> None:
    if user_code.is_live(name):
        raise InputError(
            f"{key}: '{name}' was an object passed in from Python. Pass it again, as in "
            f"fedsim.resume(folder, {argument}=...) or fedsim.run(scenario, {argument}=...)."
        )
