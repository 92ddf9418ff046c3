"""Serving one model on several ranks. An engine in a single process imports none of this."""
