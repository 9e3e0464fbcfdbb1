"""A Flower app in the layout of `flwr new`. It imports nothing of fedsim."""
