"""Sources say where the samples are.

The workers open the paths. A relative path is made absolute when the source is created.
"""

from feedline.sources import _choices, _code, _images, _media, _stream, _tables, _text
from feedline.sources._base import Source
from feedline.sources._choices import *  # noqa: F403
from feedline.sources._code import *  # noqa: F403
from feedline.sources._images import *  # noqa: F403
from feedline.sources._media import *  # noqa: F403
from feedline.sources._stream import *  # noqa: F403
from feedline.sources._tables import *  # noqa: F403
from feedline.sources._text import *  # noqa: F403

__all__ = ["Source"]
__all__ += _choices.__all__
__all__ += _code.__all__
__all__ += _images.__all__
__all__ += _media.__all__
__all__ += _stream.__all__
__all__ += _tables.__all__
__all__ += _text.__all__
