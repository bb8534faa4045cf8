"""Registers the torch.distributed backend "rondel".

`import torch` loads this module through an entry point, in every program. So it is cheap, never raises,
and imports torch only after `_register` exists. The backend itself loads when a group is made.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from rondel.text.messages import say_once

__all__: list[str] = []


def _create(options: Any, _: Any) -> Any:
    from rondel.backend import start

    return start.create(options)


def _rendezvous(usual: Callable[..., Any], url: str, **options: Any) -> Any:
    """Stands before the handler of env://, which insists on RANK and MASTER_ADDR."""
    # torch does not tell a handler which backend it serves, and the others must notice nothing.
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "init_process_group":
        frame = frame.f_back
    if frame and "rondel" in str(frame.f_locals.get("backend")):
        from rondel.backend import start

        if found := start.rendezvous(url):
            return iter([found])
    return usual(url, **options)


class _Plugins(dict[str, Any]):
    """While this table has keys, torch before 2.14 leaves a group such as "cpu:gloo" no default backend."""

    def keys(self) -> Any:
        return [name for name in self if name != "RONDEL"]


def _register() -> None:
    try:
        import torch.distributed as dist

        if dist.is_available() and "rondel" not in dist.Backend.backend_list:
            dist.Backend.register_backend("rondel", _create, extended_api=True, devices=["cpu", "cuda"])
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)
            handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
            handlers["env"] = partial(_rendezvous, handlers["env"])
    except Exception as error:
        say_once(f"could not register the torch.distributed backend: {error!r}")


_register()
