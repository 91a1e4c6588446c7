"""Measures what a toolchain does with many small models, and writes that down as rules."""
