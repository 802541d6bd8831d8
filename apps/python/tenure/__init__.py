"""GPU tensors, streams and kernels that live until their last use has finished."""

from . import _foreign_waits as _foreign_waits
from . import _launch as _launch
from . import _sharing as _sharing
from ._arguments import Argument as Argument
from ._arguments import address_of as address_of
from ._arguments import as_is as as_is
from ._arguments import cover as cover
from ._arguments import reads as reads
from ._arguments import strided as strided
from ._arguments import unmanaged as unmanaged
from ._arguments import writes as writes
from ._tenure import *  # noqa: F403
from ._tenure import __version__ as __version__
