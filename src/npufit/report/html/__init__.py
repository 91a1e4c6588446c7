"""The self-contained page behind --html."""
