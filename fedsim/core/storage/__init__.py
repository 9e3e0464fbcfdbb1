"""Files: atomic writes, text and tensors, and the run folder."""
