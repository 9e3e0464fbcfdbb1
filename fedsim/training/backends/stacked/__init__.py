"""What the batched back ends share: a stack of clients that step side by side."""
