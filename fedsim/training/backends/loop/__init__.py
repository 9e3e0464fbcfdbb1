"""The plain PyTorch loop, which defines the answer."""
