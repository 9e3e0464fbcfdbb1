"""`fedsim deploy serve`: the SuperLink, its proxy, and the submitted runs one after another."""

import logging
import math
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
from fedsim.deploy.device_run import PROGRESS, SECONDS_TO_ASK_AGAIN, DeviceRun
from fedsim.deploy.prometheus import serving_metrics
from fedsim.deploy.proxy import Proxy, find_nginx, raise_limit_of_open_files, require_free
from fedsim.deploy.registry import Registry, WithdrawnError
from fedsim.deploy.server_bundle import ServerBundle, Submission
from fedsim.experiments.runs.signals import Signals
from fedsim.runtimes.superlink.link import superlink
from fedsim.runtimes.superlink.presence import Presence
from fedsim.training.process import training_process

logger = logging.getLogger(__name__)


def serve(bundle: ServerBundle, listen_on: str | None, metrics: Address | None) -> None:
    """Runs until a signal ends it."""
    address = bundle.settings().address
    everywhere = "::" if ":" in address.host else "0.0.0.0"
    loopback = address.host.replace("localhost", "127.0.0.1")
    listen = Address(listen_on or (loopback if address.is_loopback else everywhere), address.port)
    find_nginx()
    raise_limit_of_open_files(len(bundle.devices()))
    signals = Signals()
    with signals.handled(), training_process(), locked(bundle.folder), ExitStack() as stack:
        stack.enter_context(also_logging_to(rotating_log(bundle.folder / "server.log")))
        require_free(listen)
        stack.enter_context(serving_metrics(bundle, metrics))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedsim-")))
        link = stack.enter_context(superlink())
        proxy = Proxy(listen, link.port, bundle, scratch)
        registry = stack.enter_context(Registry(bundle, link, proxy).opened())
        logger.info("Listening on %s, for devices only.", listen)
        offered: dict[tuple[Submission, str], float] = {}
        while True:
            registry.watch()
            submissions = bundle.submissions()
            if queued := [run for run in submissions if run.queued.exists()]:
                _carry_out(queued[0], registry, signals)
            else:
                _deliver_late(submissions, offered, registry, signals)
            time.sleep(0.2)


def _deliver_late(
    submissions: list[Submission],
    offered: dict[tuple[Submission, str], float],
    registry: Registry,
    signals: Signals,
) -> None:
    """`offered` has when each run's model was last offered to each device."""
    for submission in filter(Submission.owed_model, submissions):
        present, now = registry.presence(), registry.clock()
        due = [
            (submission, name)
            for name in submission.owed_model()
            if present.get(name, Presence()).online
            and now - offered.get((submission, name), -math.inf) > SECONDS_TO_ASK_AGAIN
        ]
        if not due:
            continue
        offered |= dict.fromkeys(due, now)
        try:
            DeviceRun(submission, registry, signals).deliver_late()
        except Exception as error:
            registry.watch()
            logger.warning("%s: %s", submission.folder.name, _cause_of(error))
        finally:
            user_code.forget(submission.folder)


def _cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, InputError | RunError) else explain(error)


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
        write_atomically(submission.error, cause := _cause_of(error))
        logger.warning("%s: %s", submission.folder.name, cause)
    finally:
        user_code.forget(submission.folder)
    submission.queued.unlink(missing_ok=True)
