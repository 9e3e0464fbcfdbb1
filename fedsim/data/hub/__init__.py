"""The parts of a Hugging Face data set: its splits, its columns and its targets."""
