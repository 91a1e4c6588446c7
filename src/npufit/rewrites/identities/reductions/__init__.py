"""Reductions, and the normalisations and Softmax that are built on them."""
