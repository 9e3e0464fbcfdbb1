"""Runs: the loop from scenario to run folder, and the folder itself."""
