"""Starts the ranks of a job and watches them: one supervisor, and one agent on each host."""
