from rondel.elastic.sampler import *  # noqa: F403
