"""Turns a float model into a QDQ model in the scheme of a target."""
