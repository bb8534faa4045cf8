from rondel.torch.sync_batch_norm import *  # noqa: F403
