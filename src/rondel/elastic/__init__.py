"""Training that survives failures, changes of hosts and restarts, under either API."""

from rondel.elastic.checkpoint import CheckpointError
from rondel.elastic.loop import run
from rondel.elastic.per_rank import PerRank
from rondel.elastic.reading import load
from rondel.elastic.sampler import ElasticSampler
from rondel.elastic.state import ObjectState, State
from rondel.elastic.torch_state import TorchState

__all__ = [
    "CheckpointError",
    "ElasticSampler",
    "ObjectState",
    "PerRank",
    "State",
    "TorchState",
    "load",
    "run",
]
