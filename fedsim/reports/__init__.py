"""Pictures and tables, made from a run folder alone."""
