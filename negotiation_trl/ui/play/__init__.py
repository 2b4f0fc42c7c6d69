"""Puts a player to work: against a person, or in a program."""
