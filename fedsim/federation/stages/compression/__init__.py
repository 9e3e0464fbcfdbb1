"""Smaller updates: quantisation, top-k, and error feedback."""
