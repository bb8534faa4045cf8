"""Describes the public names, signatures, flags and variables of the rondel that is installed.

    python tests/released/surface.py > tests/released/COMMIT/surface.json

The result maps each name to a signature, a value, the name that it is an alias of, or just its kind.
"""

import argparse
import contextlib
import importlib
import inspect
import json
import re
from unittest import mock

TORCH_MODULES = ["compression", "functions", "mpi_ops", "optimizer", "sync_batch_norm"]
TORCH_MODULES += ["elastic", "elastic.sampler", "elastic.state"]
MODULES = [  # a package comes before its modules
    *("rondel", "rondel.backend", "rondel.cpu", "rondel.data", "rondel.torch"),
    *(f"rondel.torch.{name}" for name in TORCH_MODULES),
    *("horovod", "horovod.runner", "horovod.runner.launch", "horovod.torch"),
    *(f"horovod.torch.{name}" for name in TORCH_MODULES),
    *(f"horovod.common.{name}" for name in ("elastic", "exceptions", "process_sets", "util")),
]
COMMANDS = ["run", "bench", "doctor", "status", "index"]
UNREMARKABLE_BASES = {"object", "ABC", "Generic", "Exception", "BaseException", "FileDataset"}
INTERNAL_VARIABLES = {"RONDEL_GUESSED_IFNAME"}


class Shown(str):
    __repr__ = str.__str__


def is_ours(kind):
    return kind.__module__.partition(".")[0] in ("rondel", "horovod")


def signature(function):
    """As in a `def`, without annotations. A default that is no literal is shown by its class's name."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, int | float | str | tuple | None):
            default = Shown(default.__name__ if inspect.isclass(default) else f"{type(default).__name__}()")
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def describe(value):
    if inspect.isclass(value):
        return "class"
    if inspect.isroutine(value):
        return signature(value)
    return f"= {value!r}" if isinstance(value, int) else "attribute"


def members(name, kind):
    """The public members that rondel gives a class, its special methods, and its public base classes."""
    for base in filter(is_ours, kind.__mro__):
        for member, value in vars(base).items():
            special = member in ("__init__", "__iter__", "__len__", "__getitem__") and callable(value)
            if special or not member.startswith("_"):
                yield f"{name}.{member}", describe(getattr(kind, member))
    for base in kind.__mro__[1:]:
        if base.__name__[0] != "_" and base.__name__ not in UNREMARKABLE_BASES:
            yield f"{name} derives from {base.__name__}", "yes"


def names():
    first_name = {}
    for path in MODULES:
        module = importlib.import_module(path)
        yield path, "module"
        public = [name for name in vars(module) if name[0] != "_" and f"{path}.{name}" not in MODULES]
        for name in getattr(module, "__all__", public):
            value, full = getattr(module, name), f"{path}.{name}"
            if callable(value) and first_name.setdefault(value, full) != full:
                yield full, f"is {first_name[value]}"
            else:
                yield full, describe(value)
                yield from members(full, value) if inspect.isclass(value) else ()
        if path == "rondel" or path.endswith((".torch", ".elastic")):  # as in hvd.elastic.state
            children = [child for child in MODULES if child.rpartition(".")[0] == path]
            found = [child for child in children if hasattr(module, child.rpartition(".")[2])]
            yield from ((f"{child} needs no import", "yes") for child in found)


def instances():
    """What only an object shows: its attributes, and the methods of a wrapped optimizer."""
    import torch

    import rondel.torch as hvd
    from rondel.data import Loader

    hvd.init()
    model = torch.nn.Linear(1, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1))
    yield from members("rondel.torch.DistributedOptimizer()", type(optimizer))
    sampler = hvd.elastic.ElasticSampler(range(3))
    list(sampler)
    state = hvd.elastic.TorchState(model, optimizer)
    for value in (hvd.ProcessSet([0]), sampler, state, hvd.elastic.state.StateHandler(1), Loader(range(3))):
        public = [name for name in vars(value) if not name.startswith("_")]
        yield from ((f"{type(value).__name__}().{name}", "attribute") for name in public)


def arguments(command, main):
    """The number of values and the default of each argument, from the parser that `main` builds."""
    stop = mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=EOFError)
    with stop as parse, contextlib.suppress(EOFError):
        main()
    for action in parse.call_args.args[0]._actions:
        default = action.default not in (None, False, argparse.SUPPRESS) and action.nargs != 0
        takes = f"takes {1 if action.nargs is None else action.nargs}"
        for flag in action.option_strings or ["ARGUMENT"]:
            yield f"$ {command} {flag}", takes + f", default {json.dumps(action.default)}" * default


def flags():
    from horovod.runner.launch import run_commandline
    from rondel.cli import main

    with mock.patch("sys.argv", ["horovodrun", "--help"]):
        yield from arguments("horovodrun", run_commandline)
    for command in COMMANDS:
        yield from arguments(f"rondel {command}", lambda command=command: main([command, "--help"]))


def variables():
    from rondel import settings

    found = re.findall(r'"((?:RONDEL|HOROVOD|GLOO)_[A-Z_]+)"', inspect.getsource(settings))
    yield from ((f"${name}", "variable") for name in set(found) - INTERNAL_VARIABLES)


if __name__ == "__main__":
    print(json.dumps(dict(sorted([*names(), *instances(), *flags(), *variables()])), indent=0))
