"""Interchangeable ways to compute a stack of clients' gradients."""
