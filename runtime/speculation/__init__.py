"""Speculative decoding: proposers draft tokens, and one step of the target verifies them."""
