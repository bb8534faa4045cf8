"""Decides what runs when. Both doors stand on it."""
