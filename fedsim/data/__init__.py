"""Data: from files to scaled tensors, split among clients."""
