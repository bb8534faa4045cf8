from rondel.torch.compression import *  # noqa: F403
