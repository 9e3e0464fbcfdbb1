"""The version of what fedsim stores."""

FORMAT = 3
"""The format of new runs. A run keeps its first format, which decides its random streams
and the defaults that it goes on with."""
