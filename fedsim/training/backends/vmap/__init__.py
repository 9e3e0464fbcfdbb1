"""Any module that `torch.vmap` batches exactly."""
