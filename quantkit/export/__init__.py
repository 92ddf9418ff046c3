"""Writing a model for other runtimes, with the codes that calibration chose."""
