"""Stages: what happens around any strategy, with a client half and a server half."""
