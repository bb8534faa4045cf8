"""Times collectives beside other libraries. `workloads` and `timing` also run in a peer's Python 3.9."""
