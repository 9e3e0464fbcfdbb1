"""What every part may use: errors, options, randomness, limits, storage and the user's code."""
