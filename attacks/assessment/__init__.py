"""Scoring a reconstruction against the truth, beside guesses that ignore the update."""

from .reconstruction import assess

__all__ = ["assess"]
