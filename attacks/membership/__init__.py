"""Membership inference: was this sample among those that a client trained on?"""
