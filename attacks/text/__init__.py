"""Reading tokens and texts from updates."""
