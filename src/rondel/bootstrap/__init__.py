"""Who this rank is, and how the ranks of a job find each other."""
