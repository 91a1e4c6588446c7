"""Calls to a toolchain: counted, resumable and packed, and the search for the operators at fault."""
