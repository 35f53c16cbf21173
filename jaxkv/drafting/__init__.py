"""Guessing the next tokens of samples, so that the model can check several in one step."""
