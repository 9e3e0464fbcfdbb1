"""Ways for each client to keep a few of its samples and drop the rest."""
