"""Flower's own programs. Run as a module, with `superlink|supernode ARGUMENTS`."""

import sys
import time

from fedsim.runtimes.flower_internals.polling import Patience, prepare_clients


class _Clock:
    """Stands in for `time` in the SuperNode, which sleeps 3 s when idle and 0.5 s when busy."""

    def __init__(self) -> None:
        self._seconds, self._patience = 0.0, Patience(0)

    def sleep(self, seconds: float) -> None:
        if seconds != self._seconds:
            self._seconds, self._patience = seconds, Patience(seconds)
        time.sleep(self._patience.next_wait())

    def __getattr__(self, name: str) -> object:
        return getattr(time, name)


def main() -> None:
    if sys.argv.pop(1) == "superlink":
        from flwr.superlink.cli import flower_superlink

        flower_superlink()
        return
    from flwr.supernode import start_client_internal
    from flwr.supernode.cli import flower_supernode

    prepare_clients()
    vars(start_client_internal)["time"] = _Clock()
    flower_supernode()


if __name__ == "__main__":
    main()
