"""Tells the user's own source files from those that came with Python or with a package."""

import os
import sysconfig
from functools import cache

_PYTHONS = (sysconfig.get_path("stdlib") + os.sep, sysconfig.get_path("scripts") + os.sep, "<frozen")
_RONDEL = os.path.dirname(os.path.dirname(__file__)) + os.sep  # it may be installed as editable


@cache
def is_installed(file: str) -> bool:
    return file.startswith((*_PYTHONS, _RONDEL)) or "/site-packages/" in file or "/dist-packages/" in file
