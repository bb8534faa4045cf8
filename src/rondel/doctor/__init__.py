"""`rondel doctor`: collects facts, measures links, diagnoses problems, and prints a report."""
