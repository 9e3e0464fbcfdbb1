"""Capturing the warnings that nested runs log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

FOR_THE_SERVER = "for_the_server"
"""In a notice's `extra`: what a device may tell its server of it, which quotes no data."""


@contextmanager
def collected_notices() -> Iterator[list[str]]:
    notices: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            notices.append(record.getMessage())

    logger = logging.getLogger("fedsim")
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [Collector(logging.WARNING)], False
    try:
        yield notices
    finally:
        logger.handlers, logger.propagate = before


@contextmanager
def notices_for_the_server() -> Iterator[list[str]]:
    notices: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            notices.extend(filter(None, [getattr(record, FOR_THE_SERVER, "")]))

    logging.getLogger("fedsim").addHandler(collector := Collector())
    try:
        yield notices
    finally:
        logging.getLogger("fedsim").removeHandler(collector)
