"""Interchangeable ways to carry out a local run."""
