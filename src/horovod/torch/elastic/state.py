from rondel.torch.elastic.state import *  # noqa: F403
