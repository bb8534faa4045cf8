"""`--profile`: where the time of a step goes, and why. runtime/profiling.py connects it to a job."""
