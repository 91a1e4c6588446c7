"""Searches for an equivalent model that fits the target. search.py has the four steps, and objective.py the aim."""
