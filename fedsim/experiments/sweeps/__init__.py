"""Sweeps: one scenario run with several settings and seeds, and compared."""
