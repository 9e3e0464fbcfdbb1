"""A node: the Flower `ClientApp`, and the clients that it hosts, with their state."""
