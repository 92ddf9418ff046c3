"""A file for each kind of block.

Its `describe` refuses what the architecture cannot compute of all such blocks, and adds their
settings to the header. Its `tensors` gives those of one block.
"""
