"""Running Flower's own strategies and apps, and the one place for its private names."""
