"""The version of what fedsim stores."""

FORMAT = 2
"""Of new runs. A run keeps the format that it began with, which decides its random streams."""
