"""Calibrating a model of the general path, whose layers transformers runs."""
