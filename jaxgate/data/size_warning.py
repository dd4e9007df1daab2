"""Hides Pillow's warning about large images, only in a thread where jaxgate is reading one.

Pillow warns from 89 million pixels, and jaxgate has a higher limit that it checks itself.
`warnings.catch_warnings` is not thread-safe, and an ordinary filter would also hide the warning from the
rest of the program. So the filter here has a category that matches nothing outside `size_warning_hidden`.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import cast

from PIL import Image

_hiding = ContextVar("hiding Pillow's size warning", default=False)


class _MatchesWhileHiding(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _hiding.get() and issubclass(category, Image.DecompressionBombWarning)


class _HiddenSizeWarning(Warning, metaclass=_MatchesWhileHiding):
    """A filter applies to the subclasses of its category, and the metaclass decides what those are."""


_FILTER = ("ignore", None, _HiddenSizeWarning, None, 0)


@contextmanager
def size_warning_hidden() -> Iterator[None]:
    """Hides Pillow's DecompressionBombWarning inside the block, for the calling thread only."""
    filters = cast(list[object], warnings.filters)
    if filters[:1] != [_FILTER]:
        # warnings.filterwarnings would first remove the entry, which another thread may be relying on.
        filters.insert(0, _FILTER)
    token = _hiding.set(True)
    try:
        yield
    finally:
        _hiding.reset(token)
