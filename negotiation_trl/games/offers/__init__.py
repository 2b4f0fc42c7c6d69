"""What the games share, as games of alternating offers: moves, turns, outcomes, logs, feedback and tactics."""
