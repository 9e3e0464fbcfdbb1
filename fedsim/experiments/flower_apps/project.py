"""The folder of a Flower app, with the settings that one run of it gets."""

import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from pydantic import NonNegativeInt, PositiveInt

from fedsim.core import user_code
from fedsim.core.errors import InputError, blame_input, suggest
from fedsim.core.options import Options, dotted
from fedsim.core.storage.documents import read_document
from fedsim.experiments.flower_apps.hosting import RunConfig, hosting_runtime
from fedsim.experiments.flower_apps.node_count import NodeCount, find_node_count
from fedsim.experiments.flower_apps.updates import RecordedUpdates
from fedsim.experiments.scenario.draft import FLOWER_APP, FLOWER_PROJECT, Draft
from fedsim.experiments.scenario.scenario import validate_section
from fedsim.runtimes.runtime import HostingRuntime

_App = TypeVar("_App")
_CONFIG = f"{FLOWER_APP}.config."
_OWN_KEYS = ("seed", "partition.clients", "runtime.kind", "record.clients", "record.rounds")


class _Top(Options):
    seed: NonNegativeInt = 0


class _Partition(Options):
    clients: PositiveInt


@dataclass(frozen=True)
class Project:
    folder: Path
    components: dict[str, str]
    config: RunConfig
    seed: int
    nodes: int
    origin_of_nodes: str
    runtime: HostingRuntime
    record: RecordedUpdates | None
    document: dict[str, Any]
    """A scenario that repeats the run."""

    @classmethod
    def of(cls, draft: Draft) -> "Project":
        """A key that is none of fedsim's belongs to the app's own configuration."""
        values = dotted(draft.values)
        path = str(values.pop(f"{FLOWER_APP}.path", ""))
        folder = user_code.anchor_path(path, draft.folder_for(f"{FLOWER_APP}.path"))
        flower = dotted(read_document(folder / FLOWER_PROJECT))
        components = _under("tool.flwr.app.components.", flower)
        if not {"serverapp", "clientapp"} <= components.keys():
            raise InputError(
                f"{folder / FLOWER_PROJECT} names no Flower app. Give its serverapp and clientapp "
                "under [tool.flwr.app.components]."
            )
        if "partition.clients" in values:
            count = NodeCount(values.pop("partition.clients"), "as set")
        else:
            count = find_node_count(folder / FLOWER_PROJECT)
        partition = {"clients": count.count}
        nodes = validate_section(_Partition, "partition", partition, draft).clients
        seed = validate_section(_Top, "", {"seed": values.pop("seed", 0)}, draft).seed
        section, chosen = _under("runtime.", values), _under("record.", values)
        record = validate_section(RecordedUpdates, "record", chosen, draft) if chosen else None
        config = _under("tool.flwr.app.config.", flower)
        for key, value in values.items():
            if not key.startswith(("runtime.", "record.")):
                _configure(config, key.removeprefix(_CONFIG), value)
        document = {
            "seed": seed,
            FLOWER_APP: {"path": str(folder), "config": config},
            "partition": partition,
            "runtime": {"kind": "local"} | section,
        } | ({"record": chosen} if chosen else {})
        runtime = hosting_runtime(section)
        return cls(folder, components, config, seed, nodes, count.origin, runtime, record, document)

    @contextmanager
    def imported(self) -> Iterator[tuple[ServerApp, ClientApp]]:
        """The apps. Their modules are dropped afterwards, so that a next run starts afresh."""
        before = set(sys.modules)
        sys.path.insert(0, str(self.folder))
        try:
            yield self._load("serverapp", ServerApp), self._load("clientapp", ClientApp)
        finally:
            sys.path.remove(str(self.folder))
            packages = {
                name.partition(":")[0].partition(".")[0] for name in self.components.values()
            }
            for name in sys.modules.keys() - before:
                if name.partition(".")[0] in packages:
                    del sys.modules[name]

    def _load(self, component: str, kind: type[_App]) -> _App:
        name = self.components[component]
        remedy = f"Correct it, or install what it needs with: pip install -e {self.folder}"
        with blame_input(f"Importing the {component} {name} failed", remedy):
            app = pkgutil.resolve_name(name)
        if not isinstance(app, kind):
            raise InputError(f"{name} is not a {kind.__name__}. Correct {FLOWER_PROJECT}.")
        return app


def _under(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}


def _configure(config: RunConfig, key: str, value: Any) -> None:
    key = "num-server-rounds" if key == "rounds" and key not in config else key
    if key not in config:
        raise InputError(
            f"{key}: the app has no such key under [tool.flwr.app.config]. "
            + suggest(key, [*config, *_OWN_KEYS])
        )
    is_text = isinstance(config[key], str)
    if not isinstance(value, bool | int | float | str) or (isinstance(value, str) and not is_text):
        raise InputError(f"{key}: {value!r} does not fit. Give a value like {config[key]!r}.")
    config[key] = value
