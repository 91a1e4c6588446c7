"""One seam in front of every real toolchain, and per vendor its adapter and the readers of its files."""
