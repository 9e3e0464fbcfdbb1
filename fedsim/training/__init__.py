"""Local training: many clients at once, as stacked tensors."""
