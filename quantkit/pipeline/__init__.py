"""From a float model and a recipe to a scored checkpoint."""
