"""`fedsim deploy serve`: the SuperLink, its proxy, and the submitted runs one after another."""

import logging
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from fedsim.core import user_code
from fedsim.core.errors import InputError, RunError, explain
from fedsim.core.logs import also_logging_to, rotating_log
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.folders import locked
from fedsim.deploy.addresses import Address
from fedsim.deploy.device_run import PROGRESS, DeviceRun
from fedsim.deploy.proxy import Proxy, find_nginx, require_free
from fedsim.deploy.registry import Registry, WithdrawnError
from fedsim.deploy.server_bundle import ServerBundle, Submission
from fedsim.experiments.runs.signals import Signals
from fedsim.runtimes.superlink.process import superlink
from fedsim.training.process import training_process

logger = logging.getLogger(__name__)


def serve(bundle: ServerBundle, listen_on: str | None) -> None:
    """Runs until a signal ends it."""
    address, _ = bundle.settings()
    everywhere = "::" if ":" in address.host else "0.0.0.0"
    loopback = address.host.replace("localhost", "127.0.0.1")
    listen = Address(listen_on or (loopback if address.is_loopback else everywhere), address.port)
    find_nginx()
    signals = Signals()
    with signals.handled(), training_process(), locked(bundle.folder), ExitStack() as stack:
        stack.enter_context(also_logging_to(rotating_log(bundle.folder / "server.log")))
        require_free(listen)
        of_link, of_proxy = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedsim-"))) for _ in "ab"
        )
        link = stack.enter_context(superlink(of_link))
        proxy = Proxy(listen, link.port, bundle, of_proxy)
        registry = stack.enter_context(Registry(bundle, link, proxy).opened())
        logger.info("Listening on %s, for devices only.", listen)
        while True:
            registry.watch()
            if queued := [run for run in bundle.submissions() if run.queued.exists()]:
                _carry_out(queued[0], registry, signals)
            time.sleep(0.2)


def _carry_out(submission: Submission, registry: Registry, signals: Signals) -> None:
    """A run stays queued if the server itself is stopped or fails."""
    log = logging.FileHandler(submission.log, encoding="utf-8")
    log.addFilter(lambda record: record.name != PROGRESS.name)  # the metrics have that
    try:
        with also_logging_to(log), registry.serving(submission):
            DeviceRun(submission, registry, signals).carry_out()
    except WithdrawnError:
        return
    except Exception as error:
        registry.watch()
        cause = str(error) if isinstance(error, InputError | RunError) else explain(error)
        write_atomically(submission.error, cause)
        logger.warning("%s: %s", submission.folder.name, cause)
    finally:
        user_code.forget(submission.folder)
    submission.queued.unlink(missing_ok=True)
