"""Federated methods, one to a file."""
