"""The kinds of block that a sublayer can hold, one to a file. `base.py` says what a block is."""
