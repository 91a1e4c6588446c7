"""Reads the traces and outputs that a device has written, and sums up what `compare` has found."""
