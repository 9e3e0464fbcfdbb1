"""From a scenario to its results: runs, sweeps, reports, and the checks on a strategy."""
