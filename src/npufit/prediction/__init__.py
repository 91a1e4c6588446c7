"""Predicts where each node runs and what goes wrong, from a target's rules."""
