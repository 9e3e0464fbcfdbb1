"""The version of what a run stores."""

FORMAT = 3
"""That of new runs. `open_run` reads the earlier ones."""
