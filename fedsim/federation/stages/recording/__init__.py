"""Recording what chosen clients sent, for attacks to read."""
