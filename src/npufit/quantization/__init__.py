"""How a model is quantised: the scheme, the ranges, the parameters of each tensor, and the Q and DQ nodes."""
