"""Plays many episodes at once and records their tokens."""
