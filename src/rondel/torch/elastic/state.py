from rondel.elastic.torch_state import *  # noqa: F403
from rondel.elastic.torch_state import _DictHandler  # noqa: F401 (older pickles name it here)
