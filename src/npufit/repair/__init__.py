"""The work of `fix --run`: measures the model, tests alternatives to its culprits, and measures it again."""
