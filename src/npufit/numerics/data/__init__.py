"""The user's data files: sample inputs, arrays, and the tensors that their names stand for."""
