"""Forms that change no operator, for wrong fusions and for overflow in fp16."""
