"""Client-level differential privacy: the mechanism, its ledger and its accounting."""
