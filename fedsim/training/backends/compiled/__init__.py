"""Chains of ordinary layers, trained by machine code that LLVM compiles for this processor."""
