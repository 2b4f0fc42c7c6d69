"""What a run trains on. The trainer speaks to a `Task`, and never asks which one it has."""
