"""Files: atomic writes, text, documents, tensors and output folders."""
