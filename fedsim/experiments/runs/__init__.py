"""Runs: from a scenario to a finished run folder."""
