"""Moves bytes among a group of ranks. What to move, and when, is decided above."""
