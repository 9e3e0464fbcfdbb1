"""What messages and grids need of Flower's private names. Check this file at an upgrade."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from flwr.app import Message
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = [
    "CLIENT_APP_RAISED",
    "NODE_UNAVAILABLE",
    "OUT_OF_STEP",
    "Run",
    "begin_run",
    "flower_logging_from",
    "set_message_id",
]

CLIENT_APP_RAISED = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
NODE_UNAVAILABLE = ErrorCode.NODE_UNAVAILABLE
OUT_OF_STEP = 100  # beyond Flower's own codes


def begin_run(run_id: int) -> Run:
    """Give this process the identity without which Flower builds no instruction."""
    TaskIdentity.run_id = run_id
    TaskIdentity.task_id = 1
    TaskIdentity.node_id = SUPERLINK_NODE_ID
    return Run.create_empty(run_id)


def set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id


@contextmanager
def flower_logging_from(level: int) -> Iterator[None]:
    """Meanwhile Flower logs nothing below this level."""
    logger = logging.getLogger("flwr")
    before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)
