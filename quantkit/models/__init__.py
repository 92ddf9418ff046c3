"""What a model is: its description, its weights, and the one forward pass."""
