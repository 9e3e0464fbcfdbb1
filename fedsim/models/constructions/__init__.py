"""Explicit constructions: models whose weights are worked out, not trained."""
