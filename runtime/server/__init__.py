"""An HTTP server around the engine, with OpenAI's and Anthropic's APIs."""
