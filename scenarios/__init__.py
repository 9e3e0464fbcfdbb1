"""Bundled scenarios: commented TOML files, run by name."""
