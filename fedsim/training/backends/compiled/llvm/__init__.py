"""From Python functions to machine code. Only this package knows LLVM."""
