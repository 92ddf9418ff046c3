"""The API described in OpenAPI, and that description as a page."""
