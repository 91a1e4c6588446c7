"""Activations and other functions of one value."""
