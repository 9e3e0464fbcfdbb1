"""The server: its rounds, its state, and its line to the nodes."""
