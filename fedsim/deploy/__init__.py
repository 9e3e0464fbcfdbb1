"""Deployment: a server and devices that run on their own, from bundles."""
