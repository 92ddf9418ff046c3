"""The engine that serves a model: scheduling, the paged cache, sampling and the server."""
