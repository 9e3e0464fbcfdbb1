"""The one error whose text a device tells the server."""

from fedsim.core.errors import RunError


class RefusalError(RunError):
    """A device's own reason not to take part. It says nothing of the data."""
