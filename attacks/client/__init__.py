"""The client, as an attacker models it: its layers, its labels and its training."""
