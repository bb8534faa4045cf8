"""Reads Horovod's YAML file of settings."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import yaml

from rondel.launch import hosts


def read(path: str, kinds: Mapping[str, Callable[[str], Any]]) -> dict[str, Any]:
    """The settings that have a value, by `section.key`, each converted by its kind; None for one that has no
    kind. A file that cannot be read is a ValueError."""
    text = hosts.read_text(path)
    # YAML reads `key:120` as one word, and complains elsewhere or not at all.
    names = "|".join(name for key in kinds for name in key.split("."))
    for number, line in enumerate(text.splitlines(), 1):
        if glued := re.search(rf"(?:^|[{{,])\s*({names}):[^ \t{{[,}}]", line.partition("#")[0]):
            raise ValueError(f"line {number}: put a plain space after `{glued[1]}:`.")
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        found = [] if root is None or root.tag.endswith(":null") else _settings(loader, root, "")
        return {key: _value(loader, node, kinds.get(key), f"line {line}: {key}") for key, line, node in found}
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "Write `key: value`, and indent with spaces."
        raise ValueError(f"is not valid YAML{line}: {error.problem}. {advice}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"is not valid YAML: {' '.join(str(error).split())}") from None


def _settings(loader: yaml.SafeLoader, mapping: yaml.Node, section: str) -> Iterator[tuple[str, int, Any]]:
    if not isinstance(mapping, yaml.MappingNode):
        raise ValueError("must hold sections, such as `timeline: {filename: trace.json}`.")
    lines: dict[str, int] = {}
    for key, _ in mapping.value:  # PyYAML would keep the last, and say nothing
        name, line = f"{section}{key.value}", key.start_mark.line + 1
        if name in lines:
            raise ValueError(f"line {line}: {name} was given at line {lines[name]} already. Merge the two.")
        lines[name] = line
    loader.flatten_mapping(mapping)  # resolves `<<: *anchor`
    entries = {f"{section}{key.value}": (key.start_mark.line + 1, node) for key, node in mapping.value}
    for name, (line, node) in entries.items():
        if isinstance(node, yaml.MappingNode) and not section:
            yield from _settings(loader, node, f"{name}.")
        elif not node.tag.endswith(":null"):
            yield name, line, node


def _value(loader: yaml.SafeLoader, node: yaml.Node, kind: Callable[[str], Any] | None, where: str) -> Any:
    if kind is None:
        return None
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError(f"{where}: it takes one value.")
    as_written = kind is str or re.fullmatch(r"[-+]?0[\d_]+", node.value)  # to YAML, 060 is octal
    try:
        return kind(node.value if as_written else str(loader.construct_object(node)))
    except (ArgumentTypeError, ValueError) as error:
        raise ValueError(f"{where}: {error}.") from None
