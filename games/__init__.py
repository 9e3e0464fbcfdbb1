"""The incentive game of Liu, Wang and Zuazua (arXiv 2411.11793). `Game` is the public name."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .game import Game

__all__ = ["Game"]


def __getattr__(name: str) -> Any:
    # Imported lazily, so that the command line can register `fedsim game` without NumPy.
    if name == "Game":
        from .game import Game

        return Game
    raise AttributeError(f"module 'fedsim.games' has no attribute {name!r}")
