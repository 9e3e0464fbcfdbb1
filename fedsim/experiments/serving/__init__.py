"""Using a finished run: predictions, and an export that needs no fedsim."""
