"""Canaries: an empirical lower bound on the epsilon of a run's privacy mechanism."""
