"""Chains of standard layers, as batched matrix products."""
