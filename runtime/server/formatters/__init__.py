"""The engine's outputs in each API's JSON. Plain dicts, since a stream makes one for each token."""
