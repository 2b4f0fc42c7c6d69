"""Whoever answers a conversation: a script, a local model or a server."""
