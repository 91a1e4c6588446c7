"""From a failing model to a small reproducer that can be posted, in few toolchain calls."""
