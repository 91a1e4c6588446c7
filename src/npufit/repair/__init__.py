"""The loop behind `fix --run`: measure the model, try other forms of its culprits in small, and measure it again."""
