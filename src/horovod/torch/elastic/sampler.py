from rondel.torch.elastic.sampler import *  # noqa: F403
