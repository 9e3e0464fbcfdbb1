"""The command line. Nothing here imports PyTorch until a command needs it."""
