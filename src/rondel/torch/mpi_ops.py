"""Everything that Horovod has under this name: identity, collectives and process sets."""

from rondel.errors import HorovodInternalError as HorovodInternalError
from rondel.torch.arguments import *  # noqa: F403
from rondel.torch.basics import *  # noqa: F403
from rondel.torch.compression import Compression as Compression
from rondel.torch.handles import *  # noqa: F403
from rondel.torch.ops import *  # noqa: F403
from rondel.torch.process_sets import *  # noqa: F403
