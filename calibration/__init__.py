"""Calibration text, and the walk that gathers statistics from it."""
