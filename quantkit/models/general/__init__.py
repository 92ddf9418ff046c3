"""The general path: a model that has no family here, described and run by transformers."""
