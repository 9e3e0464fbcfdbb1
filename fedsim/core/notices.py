"""Capturing the warnings that nested runs log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collected_notices() -> Iterator[list[str]]:
    notices: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            notices.append(record.getMessage())

    logger = logging.getLogger("fedsim")
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [Collector()], False
    try:
        yield notices
    finally:
        logger.handlers, logger.propagate = before
