"""The pictures that a run draws of itself, and what all pictures share."""
