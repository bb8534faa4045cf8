"""`rondel doctor`: collects facts, measures links, draws findings from both, and prints them."""
