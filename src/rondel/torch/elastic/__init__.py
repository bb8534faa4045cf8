"""`hvd.elastic`: training that survives failures, changes of hosts and restarts."""

from rondel.torch.elastic.checkpoint import CheckpointError
from rondel.torch.elastic.common import ObjectState, State
from rondel.torch.elastic.loop import run
from rondel.torch.elastic.sampler import ElasticSampler
from rondel.torch.elastic.state import TorchState

__all__ = ["CheckpointError", "ElasticSampler", "ObjectState", "State", "TorchState", "run"]
