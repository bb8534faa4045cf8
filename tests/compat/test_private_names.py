"""Private names of torch are used in compat/ only, so that a new torch can break rondel in one place."""

import ast
import re
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"
NAMESPACE = re.compile(r"vars\(.+\)|.+\.__dict__")
PRIVATE = re.compile(r"_(?!_|rondel_)\w+")
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}


def is_private(dotted):
    return any(map(PRIVATE.fullmatch, dotted.split(".")))


def definitions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) == "self")


def uses(tree, ours):
    """Private imports from torch, and private attributes that are not `ours` or the standard library's."""
    packages = {}  # by the name that an import binds
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                packages[alias.asname or alias.name.partition(".")[0]] = package = path.partition(".")[0]
                if package == "torch" and is_private(path):
                    yield node.lineno, path
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner, name = node.value, node.attr
        elif isinstance(node, ast.Call) and re.fullmatch("(get|has|set)attr", ast.unparse(node.func)):
            owner, name = node.args[0], ast.unparse(node.args[1]).strip("'")
        elif isinstance(node, ast.Subscript) and NAMESPACE.fullmatch(ast.unparse(node.value)):
            owner, name = node.value, ast.unparse(node.slice).strip("'")
        else:
            continue
        package = packages.get(ast.unparse(owner).partition(".")[0])
        known = name in ours | NAMED_TUPLE or package in {*sys.stdlib_module_names, "rondel"}
        if is_private(name) and (package == "torch" or not known):
            yield node.lineno, name


def test_only_compat_uses_private_names_of_torch():
    trees = {
        path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py") if "compat" not in path.parts[-3:]
    }
    assert len(trees) > 100
    ours = {name for tree in trees.values() for name in definitions(tree)}
    assert [f"{path}:{line}: {name}" for path, tree in trees.items() for line, name in uses(tree, ours)] == []


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("from torch.utils._pytree import tree_map", True),
        ("from torch.nn.modules.batchnorm import _BatchNorm as Base", True),
        ("import torch.distributed as dist; _world = 1; dist.distributed_c10d._world", True),
        ("tensor._version", True),
        ("scaler._unscale_grads_ = print", True),
        ("getattr(tensor, '_base', None)", True),
        ("vars(function)['_torchdynamo_disable'] = True", True),
        ("import os, torch; os._exit(torch.__version__); self._own = other._own", False),
    ],
)
def test_each_way_to_reach_a_private_name_is_seen(code, found):
    tree = ast.parse(code)
    assert bool([*uses(tree, {*definitions(tree)})]) == found
