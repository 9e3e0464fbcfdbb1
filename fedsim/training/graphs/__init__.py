"""A training step as a graph of a few primitives, captured once from PyTorch's own passes."""
