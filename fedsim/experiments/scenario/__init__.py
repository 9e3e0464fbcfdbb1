"""Scenarios: reading, overriding, checking and documenting them."""
