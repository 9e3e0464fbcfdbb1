"""The version of what fedsim stores."""

FORMAT = 2
"""The format of new runs. A run keeps its first format, which decides its random streams."""
