"""Unmodified Flower apps on fedsim's grids."""
