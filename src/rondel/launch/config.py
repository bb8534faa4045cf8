"""Reads Horovod's YAML file of settings."""

from typing import Any

from rondel.launch import hosts


def read(path: str) -> dict[str, Any]:
    """The values that are not empty, by `section.key`. A file that cannot be read is a ValueError."""
    import yaml

    try:
        tree = yaml.safe_load(hosts.read_text(path))
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "Write `key: value`, and indent with spaces."
        raise ValueError(f"is not valid YAML{line}: {error.problem}. {advice}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict | None):
        raise ValueError("must hold sections, such as `timeline: {filename: trace.json}`.")
    values: dict[str, Any] = {}
    for section, body in (tree or {}).items():
        if isinstance(body, dict):
            values |= {f"{section}.{key}": value for key, value in body.items()}
        else:
            values[str(section)] = body
    return {key: value for key, value in values.items() if value is not None}
