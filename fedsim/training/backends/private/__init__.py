"""DP-SGD: local training on Poisson batches, with clipped and noised gradients."""
