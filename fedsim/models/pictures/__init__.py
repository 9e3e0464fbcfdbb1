"""The pictures that belong to one kind of model."""
