"""Finding out what a module does, by running a copy of it."""
