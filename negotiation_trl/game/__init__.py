"""The bargaining game: catalogue, replies, referee, reward, prompts and feedback. Imports no torch."""
