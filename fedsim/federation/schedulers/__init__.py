"""Schedulers: who trains from which model, and when the server updates."""
