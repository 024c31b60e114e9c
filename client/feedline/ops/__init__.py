"""Ops say what is done to each sample. Their meanings and defaults are those of torchvision.

A size is one number, or a height and a width.
"""

from feedline.ops import (
    _affine,
    _buckets,
    _code,
    _colour,
    _geometric,
    _media,
    _nesting,
    _scenes,
    _sequences,
    _transforms,
    _views,
)
from feedline.ops._affine import *  # noqa: F403
from feedline.ops._base import Op
from feedline.ops._buckets import *  # noqa: F403
from feedline.ops._code import *  # noqa: F403
from feedline.ops._colour import *  # noqa: F403
from feedline.ops._geometric import *  # noqa: F403
from feedline.ops._media import *  # noqa: F403
from feedline.ops._nesting import *  # noqa: F403
from feedline.ops._scenes import *  # noqa: F403
from feedline.ops._sequences import *  # noqa: F403
from feedline.ops._transforms import *  # noqa: F403
from feedline.ops._views import *  # noqa: F403

__all__ = ["Op"]
__all__ += _affine.__all__
__all__ += _buckets.__all__
__all__ += _code.__all__
__all__ += _colour.__all__
__all__ += _geometric.__all__
__all__ += _media.__all__
__all__ += _nesting.__all__
__all__ += _scenes.__all__
__all__ += _sequences.__all__
__all__ += _transforms.__all__
__all__ += _views.__all__
