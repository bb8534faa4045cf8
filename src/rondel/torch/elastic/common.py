from rondel.elastic.state import ObjectState, State  # noqa: F401 (older pickles name them here)
