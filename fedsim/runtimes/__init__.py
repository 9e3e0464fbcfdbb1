"""Runtimes: each supplies the Flower `Grid` that the server talks to."""
