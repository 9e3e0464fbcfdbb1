"""Attacks through the row space of a layer's update, which its inputs span."""
