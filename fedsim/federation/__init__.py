"""What the server, the nodes and strategies share: the interface, the messages, the settings."""
