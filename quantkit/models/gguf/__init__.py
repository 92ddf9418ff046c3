"""A model in the terms of GGUF: one table of names and settings, to write files and read them."""
