"""Training that survives failures, changes of hosts and restarts. Users reach it as `hvd.elastic`."""
