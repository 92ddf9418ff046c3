"""The number formats that codes can be in, one kind to a file."""
