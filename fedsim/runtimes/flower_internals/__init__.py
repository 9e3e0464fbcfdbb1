"""What a real SuperLink needs of Flower's private names. Check these files at an upgrade."""
