"""An audit: what a scenario leaks, against the strength of its defence."""
