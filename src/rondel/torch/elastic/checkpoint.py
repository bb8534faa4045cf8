from rondel.elastic.checkpoint import CheckpointError  # noqa: F401 (older pickles name it here)
