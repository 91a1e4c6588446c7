"""Searches for an equivalent model that fits the target."""
