"""Pools over windows and over whole planes."""
