from rondel.elastic.snapshot import DoubleBuffer, Snapshot  # noqa: F401 (older pickles name them here)

Shelf = DoubleBuffer
