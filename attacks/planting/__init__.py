"""A server that lies: it plants weights, and reads samples out of the secure sum."""
