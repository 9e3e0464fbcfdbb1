"""Explicit constructions: models whose weights have a closed form and are not trained."""
