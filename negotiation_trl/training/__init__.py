"""The trainer, its settings, the self-teacher and the warm start."""
