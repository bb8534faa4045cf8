from rondel.torch.functions import *  # noqa: F403
