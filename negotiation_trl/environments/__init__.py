"""Environments other than the game in process: a user's own, and those behind a server."""
