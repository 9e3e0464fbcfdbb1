"""The parts of a real Flower federation: keys, processes, and what a device is given."""
