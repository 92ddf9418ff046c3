"""Starting several ranks, the process groups that join them, and ending them together."""
