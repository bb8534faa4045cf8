"""Registers the torch.distributed backend "rondel".

`import torch` loads this module through an entry point, in every program. So it is cheap, never raises,
and imports torch only after `_register` exists. The backend itself loads when a group is made.
"""

from importlib import import_module

from rondel.compat.registration import LazyBackend
from rondel.text.messages import say_once

__all__: list[str] = []


def _register() -> None:
    try:
        import torch.distributed as dist

        if dist.is_available() and "rondel" not in dist.Backend.backend_list:
            LazyBackend(
                "rondel",
                lambda options: import_module("rondel.backend.start").create(options),
                lambda url: import_module("rondel.backend.start").rendezvous(url),
            )
    except Exception as error:
        say_once(f"could not register the torch.distributed backend: {error!r}")


_register()
