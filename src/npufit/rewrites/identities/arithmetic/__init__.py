"""Element-wise operators of several operands, comparisons and Cast."""
