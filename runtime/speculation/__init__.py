"""Speculative decoding: proposers guess tokens, and one step of the model verifies them."""
