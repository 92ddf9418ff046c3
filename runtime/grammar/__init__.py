"""Constrained output: from a schema or a pattern to the tokens that may come next.

llguidance is imported only when a request needs it.
"""
