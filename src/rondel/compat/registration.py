"""Registers a backend's name with torch.distributed, and nothing more until that name is used.

A backend needs two more things, and each would affect programs that never ask for it:

- An entry in `Backend._plugins`. While there is one, torch before 2.14 leaves a group such as "cpu:gloo"
  without a default backend.
- A say in the env:// rendezvous, which insists on RANK and MASTER_ADDR and runs before the backend is
  created. torch does not tell a rendezvous handler which backend it serves.

`Backend("name")` reads the attribute `Backend.NAME`, and is the one thing that `init_process_group` does with
the name before the rendezvous. So that attribute sets up both. All of this was seen in torch 2.8 to 2.14.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any


class LazyBackend:
    """`rendezvous(url)` returns the store, the rank and the size, or None to leave that to torch."""

    def __init__(self, name: str, create: Callable[..., Any], rendezvous: Callable[[str], Any]) -> None:
        import torch.distributed as dist

        self._name, self._create, self._rendezvous, self._dist = name, create, rendezvous, dist
        self._handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
        self._torchs_handler: Any = None
        dist.Backend.register_backend(name, self._create_group, extended_api=True, devices=["cpu", "cuda"])
        self._plugin = dist.Backend._plugins.pop(name.upper())
        setattr(dist.Backend, name.upper(), self)

    def __get__(self, *_: object) -> str:
        self._dist.Backend._plugins[self._name.upper()] = self._plugin
        if not self._dist.is_initialized() and not self._torchs_handler:
            self._torchs_handler, self._handlers["env"] = self._handlers["env"], self._handle_env
        return self._name

    def _restore_handler(self) -> None:
        if self._torchs_handler:
            self._handlers["env"], self._torchs_handler = self._torchs_handler, None

    def _handle_env(self, url: str, **options: Any) -> Iterator[Any]:
        self._restore_handler()
        found = self._rendezvous(url)
        return iter([found]) if found else self._handlers["env"](url, **options)

    def _create_group(self, options: Any, pg_options: Any) -> Any:
        self._restore_handler()
        self._dist.Backend._plugins.pop(self._name.upper(), None)
        return self._create(options, pg_options)
