"""The processes runtime: a real SuperLink and SuperNodes, on loopback."""

import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedsim.core.errors import RunError
from fedsim.core.storage.disk_space import scratch_folder
from fedsim.core.systems import require_posix
from fedsim.data.samples import Samples
from fedsim.federation import messages
from fedsim.federation.node.setup import NodeSetup
from fedsim.runtimes.runtime import Runtime
from fedsim.runtimes.superlink.apps import Blueprint
from fedsim.runtimes.superlink.children import Child
from fedsim.training.process import allocated_cpus


class ProcessRuntime(Runtime):
    """Flower's SuperLink and a SuperNode for each worker, with TLS and node authentication."""

    def check(self) -> None:
        require_posix('runtime.kind = "processes"')
        self.device_here()

    @contextmanager
    def grid(self, setup: NodeSetup, blueprint: Blueprint) -> Iterator[Grid]:
        from fedsim.runtimes.superlink import keys, shares
        from fedsim.runtimes.superlink.device_bundle import DeviceBundle
        from fedsim.runtimes.superlink.device_settings import DeviceSettings
        from fedsim.runtimes.superlink.enrolment import Enrolment
        from fedsim.runtimes.superlink.grid import LinkGrid
        from fedsim.runtimes.superlink.link import superlink

        enrolment = Enrolment.of(blueprint, setup, uuid.uuid4().hex)
        is_in_memory = isinstance(setup.data.samples, Samples)
        enrolment = enrolment if is_in_memory else enrolment.reading_the_data(blueprint.document)
        gpus = _visible_gpus() if self.device_here().type == "cuda" else []
        count = min(self.workers or len(gpus) or allocated_cpus(), len(setup.data.clients))
        threads = {"OMP_NUM_THREADS": str(max(1, allocated_cpus() // count))}
        with ExitStack() as stack:
            root = stack.enter_context(scratch_folder())
            keys.write_certificates(root, [])
            link = stack.enter_context(superlink(root))
            hosted, children = {}, []
            for worker in range(count):
                folder, clients = root / f"worker-{worker}", setup.data.clients[worker::count]
                address, authority = f"127.0.0.1:{link.port}", root / keys.AUTHORITY
                settings = DeviceSettings(server=address, data=shares.SHARE, simulated=True)
                bundle = DeviceBundle.create(folder, authority, enrolment.app, settings)
                if is_in_memory:
                    shares.save_share(folder / shares.SHARE, setup.data.share(clients), {})
                link.state.register(key := keys.public_bytes(bundle.key()))
                hosted[key] = clients
                command = [sys.executable, "-P", "-m", "fedsim", "deploy", "join", folder]
                gpu = {"CUDA_VISIBLE_DEVICES": gpus[worker % len(gpus)]} if gpus else {}
                child = Child(f"Worker {worker}", command, folder / "log", threads | gpu)
                children.append(stack.enter_context(child))
            for child in children:
                stack.callback(child.dismiss)  # all at once, before each is waited for

            def watch() -> None:
                link.require_alive()
                for child in children:
                    child.require_alive()

            while not all(node.online for node in link.state.presence().values()):
                watch()
                time.sleep(0.1)
            grid = LinkGrid(link, watch)
            greetings = [
                Message(
                    enrolment.for_clients(hosted[key]).attach(RecordDict()),
                    at.node,
                    messages.ROSTER,
                )
                for key, at in link.state.presence().items()
            ]
            for reply in grid.send_and_receive(greetings):
                if reply.has_error():
                    raise RunError(f"A worker could not start:\n{reply.error.reason}")
            yield grid

    def describe(self, grid: Grid) -> str:
        workers = len(list(grid.get_node_ids()))
        return f"processes, a SuperLink and {workers} SuperNode{'s' * (workers > 1)} on loopback"


def _visible_gpus() -> list[str]:
    """Each as `CUDA_VISIBLE_DEVICES` would name it."""
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(number) for number in range(count)]
