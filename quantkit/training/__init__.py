"""Training: to win back accuracy, to teach a task, and to make draft heads."""
