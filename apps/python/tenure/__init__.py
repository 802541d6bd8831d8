"""GPU tensors, streams and kernels that live until their last use has finished."""

from ._tenure import *  # noqa: F403
from ._tenure import __version__ as __version__
