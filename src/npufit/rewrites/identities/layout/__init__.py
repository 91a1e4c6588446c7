"""Operators that only move, repeat or resample data."""
