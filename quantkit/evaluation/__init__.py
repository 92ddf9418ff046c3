"""Scoring checkpoints, and the gate that compares scores."""
