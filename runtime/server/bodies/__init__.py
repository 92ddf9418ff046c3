"""The bodies of requests, a file for each API.

Types are checked here, ranges by `SamplingParams`, and messages and tools by the engine's `Chat`.
"""
