"""Logs of programs that run unattended: with times, and of bounded size."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from logging.handlers import RotatingFileHandler
from pathlib import Path

_MOST_BYTES, _OLDER_FILES = 2**20, 2

TIMED = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S%z")


def rotating_log(path: Path) -> logging.Handler:
    handler = RotatingFileHandler(path, "a", _MOST_BYTES, _OLDER_FILES, "utf-8")
    handler.setFormatter(TIMED)
    return handler


@contextmanager
def also_logging_to(handler: logging.Handler) -> Iterator[None]:
    """Meanwhile every handler of fedsim's notices gives their times."""
    logger = logging.getLogger("fedsim")
    before = {own: own.formatter for own in logger.handlers}
    with closing(handler):
        logger.addHandler(handler)
        for own in logger.handlers:
            own.setFormatter(TIMED)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            for own, formatter in before.items():
                own.setFormatter(formatter)
