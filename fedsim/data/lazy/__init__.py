"""Samples that stay in a `Dataset` until a batch needs them."""
