from rondel.torch.optimizer import *  # noqa: F403
