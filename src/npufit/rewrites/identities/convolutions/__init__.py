"""Conv and ConvTranspose, and what pools have in common with them."""
