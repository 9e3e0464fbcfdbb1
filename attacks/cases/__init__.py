"""What is attacked: recorded updates, their sums, and updates from elsewhere."""

from .recorded import RecordedRun

__all__ = ["RecordedRun"]
