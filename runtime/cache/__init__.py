"""The paged cache: which blocks each sequence holds, and which prefixes can be reused."""
