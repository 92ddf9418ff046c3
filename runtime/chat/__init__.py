"""Chats: from messages and tools to a prompt, and from a reply to reasoning, text and calls."""
