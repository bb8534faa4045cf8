from rondel.torch.process_sets import *  # noqa: F403
