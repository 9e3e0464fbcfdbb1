"""`fedsim deploy init` and `fedsim deploy add`: writing the bundles."""

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
import torch

from fedsim.core.errors import InputError
from fedsim.core.limits import memory
from fedsim.core.randomness import Integers
from fedsim.core.storage.atomic import atomic_folder, write_secret
from fedsim.core.storage.folders import require_empty
from fedsim.data.client_splits import without_supplied_parts
from fedsim.data.dataset import Dataset
from fedsim.data.lazy.store import LazySamples
from fedsim.data.remote import Remote
from fedsim.data.samples import ClientData, Samples, SampleStore
from fedsim.data.spec import DataSpec
from fedsim.deploy import compose, device_experiment, tokens
from fedsim.deploy.addresses import Address
from fedsim.deploy.protection import with_protection_of
from fedsim.deploy.server_bundle import (
    ServerBundle,
    ServerSettings,
    natural_order,
    require_plain_name,
)
from fedsim.deploy.specifications import read_spec, summarised_sizes
from fedsim.experiments.runs.experiment import split_data
from fedsim.experiments.runs.request import Request, drafted
from fedsim.experiments.scenario.scenario import Scenario, check_scenario
from fedsim.runtimes.superlink import keys, shares
from fedsim.runtimes.superlink.apps import App
from fedsim.runtimes.superlink.device_bundle import TOKEN, DeviceBundle, read_settings
from fedsim.runtimes.superlink.device_settings import DeviceSettings
from fedsim.runtimes.superlink.portable import write_files

logger = logging.getLogger(__name__)

_MOST_DEVICES = 1000
_SHARE_OF_MEMORY = 16
_ROOM_TO_GROW = 2


@dataclass(frozen=True)
class Order:
    scenario: str
    overrides: dict[str, Any]
    address: Address
    devices: str | None
    """A number, or names between commas."""
    split: bool
    test_data: bool | None
    """Whether the server gets the held-out samples. None leaves that to the data."""
    spec_from: list[Path]
    token_days: float


def initialise(order: Order, out: Path) -> tuple[list[str], bool]:
    """The devices' names, and whether they were given simulated shares."""
    require_empty(out)
    names = None if order.devices is None else _names(order.devices)
    with drafted(order.scenario, Request(order.overrides, {}, None, True)) as draft:
        scenario = check_scenario(draft, {})
        if names is not None:
            draft.override("partition.clients", len(names))
            if (scenario.server.clients_per_round or 0) > len(names):
                logger.warning("Dropped server.clients_per_round, which is more than the devices.")
                draft.override("server.clients_per_round", None)
            scenario = check_scenario(draft, {})
        section = scenario.document["data"]
        split = order.split or not (type(scenario.data).accepts("path") or ":" in section["name"])
        test_data = order.test_data is not False
        if not order.spec_from:
            data, owners, clients = split_data(scenario)
            if order.test_data is None and data.is_carved and not split:
                _leave_testing_to_the_devices(scenario)
                test_data = False
            data = without_supplied_parts(data)  # the server could not know of them
            spec, held_out = data.spec, data.held_out
            sizes = [size for size in np.bincount(owners).tolist() if size]
        elif split or names is None:
            raise InputError(
                "--spec reads no data. Give it --devices, data with a path, and no --split."
            )
        else:
            spec, held_out, clients = read_spec(order.spec_from, scenario), {}, len(names)
            sizes = summarised_sizes(order.spec_from)
        names = names or _names(str(clients))
        if split and (clients != len(names) or len(np.unique(owners)) < clients):
            raise InputError(
                f"The partition gives data to {len(np.unique(owners)):,} clients, and there are "
                f"{len(names):,} devices. Make them as many."
            )
        if split:
            _require_two_tensors(data)
        if test_data and not all(_fits_a_file(held, spec) for held in held_out.values()):
            logger.warning(
                "The server cannot hold such test samples, so the devices will evaluate."
            )
            held_out = {}
        remote = Remote(
            spec, held_out if test_data else {}, device_experiment.presumed_sizes(len(names))
        )
        experiment = device_experiment.plan(scenario, remote)
        app = App.of(experiment.blueprint, experiment.setup)
    data_path = _usual_data(scenario)
    settings = ServerSettings(*order.address, data_path, _ROOM_TO_GROW * max(sizes, default=0))
    terms = DeviceSettings(server=str(order.address), data=Path(data_path))
    terms = with_protection_of(experiment, app, sizes, terms)
    with atomic_folder(out) as folder:
        server = _write_server(folder / "server", settings, scenario, remote, app)
        server.device_settings.write_text(terms.to_toml(), "utf-8")
        if split:
            terms = terms.model_copy(update={"data": Path("data", shares.SHARE)})
        for name in names:
            _write_device(server, name, folder / "devices" / name, terms, order.token_days)
        if split:
            data = replace(data, held_out={}) if test_data else data
            folders = [folder / "devices" / name for name in names]
            _deal(data, owners, experiment.assembled.model.layout.dtype, folders)
        compose.write_fleet(folder, order.address, names)
    return names, split


def _leave_testing_to_the_devices(scenario: Scenario) -> None:
    """A device trains on all its data, so a server's copy of some of that would be no test."""
    overlap = "The scenario cuts its test samples from data that the devices may hold too"
    if scenario.privacy is not None or scenario.data.server_fraction:
        raise InputError(
            f"{overlap}, and they would then train on them. If their samples are others, give "
            "--test-data. If not, give --split; or --no-test-data, under which the devices "
            "evaluate and send their metrics without noise."
        )
    logger.warning(
        "%s. So the server gets no samples, and each device holds out its own. If the devices' "
        "samples are others, --test-data gives the server its test set.",
        overlap,
    )


def _fits_a_file(samples: SampleStore, spec: DataSpec) -> bool:
    """Whether they are two tensors, of a size that the memory holds."""
    is_small = len(samples) * samples.sample_bytes < memory() // _SHARE_OF_MEMORY
    return isinstance(samples, Samples) or (spec.kind != "structured" and is_small)


def _require_two_tensors(data: Dataset) -> None:
    is_random = isinstance(data.train, LazySamples) and data.train.reader.is_random
    if is_random or not all(
        _fits_a_file(s, data.spec) for s in (data.train, *data.held_out.values())
    ):
        raise InputError(
            "--split: a share holds fixed samples whose input is one tensor, and must fit in "
            "memory. Leave --split out, and give each device its own files."
        )


def _deal(data: Dataset, owners: Integers, dtype: torch.dtype, folders: list[Path]) -> None:
    """Each device gets its client's samples, and an equal part of any held-out ones."""
    count = len(folders)
    dealt = ClientData.from_owners(data.spec.prepare(data.train, dtype), owners, count)
    dealt = replace(dealt, held_out=data.prepared_parts(dtype))
    for client, folder in enumerate(folders):
        own = {
            s: data.spec.prepare(held[client::count], dtype) for s, held in data.held_out.items()
        }
        shares.save_share(folder / "data" / shares.SHARE, dealt.share(np.array([client])), own)


def add_device(server: ServerBundle, name: str, out: Path, token_days: float) -> None:
    require_plain_name(name)
    if name in server.devices():
        raise InputError(f"There is a device '{name}' already. Revoke it, or choose another name.")
    if out.exists():
        raise InputError(f"{out} exists, and nothing is overwritten. Choose another --out.")
    settings = server.settings()
    own = {"server": str(settings.address), "data": Path(settings.device_data)}
    if server.device_settings.exists():
        terms = read_settings(server.device_settings).model_copy(update=own)
    else:
        logger.warning(
            "The server has no %s, so the device will accept any protection. Set its terms in %s.",
            *(server.device_settings.name, out / "device.toml"),
        )
        terms = DeviceSettings.model_validate(own)
    _write_device(server, name, out, terms, token_days)


def _names(devices: str) -> list[str]:
    if devices.strip().isdecimal():
        if not 1 <= int(devices) <= _MOST_DEVICES:
            raise InputError(f"--devices: give a number from 1 to {_MOST_DEVICES:,}.")
        return [f"device-{number}" for number in range(int(devices))]
    names = [name.strip() for name in devices.split(",") if name.strip()]
    for name in names or [""]:
        require_plain_name(name)
    if len(set(names)) < len(names):
        raise InputError("--devices: a name is given twice. Give each once.")
    return sorted(names, key=natural_order)


def _usual_data(scenario: Scenario) -> str:
    source = Path(scenario.document["data"].get("path", ""))
    return f"data/{source.name}" if source.is_file() or source.suffix == ".csv" else "data"


def _write_server(
    folder: Path, settings: ServerSettings, scenario: Scenario, remote: Remote, app: App
) -> ServerBundle:
    folder.mkdir(mode=0o700)
    server = ServerBundle(folder)
    (folder / "server.toml").write_text(tomli_w.dumps(asdict(settings)), "utf-8")
    keys.write_certificates(folder, [settings.host, compose.FLEET_HOST])
    device_experiment.write_scenario(scenario, server.scenario)
    write_files(server.app, app.files)
    if remote.held_out:
        shares.save_splits(server.held_out, remote.held_out)
    compose.write_server(folder, settings.address)
    return server


def _write_device(
    server: ServerBundle, name: str, folder: Path, terms: DeviceSettings, token_days: float
) -> None:
    DeviceBundle.create(folder, server.folder / keys.AUTHORITY, App.read(server.app), terms)
    compose.write_device(folder, name)
    write_secret(folder / TOKEN, f"{tokens.issue(server, name, token_days)}\n".encode())
