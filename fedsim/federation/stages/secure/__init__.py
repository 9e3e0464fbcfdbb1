"""Secure aggregation by pairwise masks (Bonawitz et al., CCS 2017)."""
