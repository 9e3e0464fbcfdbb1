"""Flower's own strategies, on this engine."""
