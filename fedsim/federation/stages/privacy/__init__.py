"""Differential privacy: the mechanism, its ledger and its accounting."""
