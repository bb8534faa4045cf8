from horovod.torch.elastic import sampler, state  # noqa: F401
from rondel.torch.elastic import *  # noqa: F403
