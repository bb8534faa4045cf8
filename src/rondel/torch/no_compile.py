"""Keeps torch.compile out of rondel's own code, which it would spend minutes on."""

from types import FunctionType
from typing import Any, TypeVar

from rondel.compat import dynamo

_Function = TypeVar("_Function")


def function(marked: _Function) -> _Function:
    """A call to it is a graph break, and nothing that it calls is compiled."""
    assert isinstance(marked, FunctionType)
    dynamo.disable(marked)
    return marked


def module(names: dict[str, Any]) -> None:
    """The same for each function that a module defines. Pass its `globals()`."""
    for value in names.values():
        if isinstance(value, FunctionType) and value.__globals__ is names:
            function(value)
