from rondel.torch.elastic.common import ObjectState, State
from rondel.torch.elastic.loop import run_fn

__all__ = ["ObjectState", "State", "run_fn"]
