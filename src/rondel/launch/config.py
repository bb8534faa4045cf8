"""Reads Horovod's YAML file of settings."""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import yaml

from rondel.launch import hosts


class Setting(NamedTuple):
    line: int
    text: str | None  # as it is written; None for a list or a mapping
    value: Any  # as YAML reads it, except that 060 is not octal


def read(path: str, known: Collection[str]) -> dict[str, Setting]:
    """The settings that have a value, by `section.key`. A file that cannot be read is a ValueError."""
    text = hosts.read_text(path)
    # YAML reads `key:120` as one word, and complains elsewhere or not at all.
    names = "|".join(name for key in known for name in key.split("."))
    for number, line in enumerate(text.splitlines(), 1):
        if glued := re.search(rf"(?:^|[{{,])\s*({names}):[^ \t{{[,}}]", line.partition("#")[0]):
            raise ValueError(f"line {number}: put a plain space after `{glued[1]}:`.")
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        return {} if root is None or root.tag.endswith(":null") else dict(_settings(loader, root, ""))
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "Write `key: value`, and indent with spaces."
        raise ValueError(f"is not valid YAML{line}: {error.problem}. {advice}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"is not valid YAML: {' '.join(str(error).split())}") from None


def _settings(loader: yaml.SafeLoader, mapping: yaml.Node, section: str) -> Iterator[tuple[str, Setting]]:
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
        elif not isinstance(node, yaml.ScalarNode):
            yield name, Setting(line, None, None)
        elif not node.tag.endswith(":null"):
            padded = re.fullmatch(r"[-+]?0[\d_]+", node.value)
            yield name, Setting(line, node.value, node.value if padded else loader.construct_object(node))
