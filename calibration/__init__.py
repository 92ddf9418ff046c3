"""Calibration: running samples through a model, a sublayer at a time, to gather statistics."""
