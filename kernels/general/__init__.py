"""Running a model of the general path on transformers."""
