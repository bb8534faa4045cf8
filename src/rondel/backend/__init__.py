"""Registers the torch.distributed backend "rondel".

`import torch` loads this module through an entry point, in every program. So it is cheap, never raises,
and imports torch only after `_register` exists. The backend itself loads when a group is made.
"""

import atexit
import os
from importlib import import_module
from typing import Any

from rondel import settings
from rondel.compat import adoption
from rondel.compat.registration import LazyBackend
from rondel.text.messages import say_once

__all__: list[str] = []


def _create(options: Any, pg_options: Any) -> Any:
    return import_module("rondel.backend.start").create(options, pg_options)


def _rendezvous(url: str) -> Any:
    return import_module("rondel.backend.start").rendezvous(url)


def _adopts() -> bool:
    try:
        return settings.adopt()
    except ValueError as error:
        say_once(f"{error} No group is adopted.")
        return False


def _register() -> None:
    try:
        import torch.distributed as dist

        if dist.is_available() and "rondel" not in dist.Backend.backend_list:
            LazyBackend("rondel", _create, _rendezvous)
            if _adopts():
                import_module("rondel.bootstrap.torch_variables").export()
                adoption.adopt(_rendezvous)
            elif "RONDEL_STORE" in os.environ and os.environ.get("HOROVOD_RANK") == "0":
                atexit.register(adoption.suggest)
    except Exception as error:
        say_once(f"could not register the torch.distributed backend: {error!r}")


_register()
