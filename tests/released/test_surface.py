"""A program that was written for a release keeps working. `surface.py` has recorded what each one offered."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def parameters(signature):
    """The positional and the keyword-only parameters as (name, default), and the rest of the signature."""
    given = ast.parse(f"def f{signature}: pass").body[0].args
    positional = [each.arg for each in given.posonlyargs + given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + [*map(ast.unparse, given.defaults)]
    keywords = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    keywords = [(each.arg, default and ast.unparse(default)) for each, default in keywords]
    return list(zip(positional, defaults, strict=True)), keywords, given


def takes_every_call(old, new):
    old_positional, old_keywords, old = parameters(old)
    new_positional, new_keywords, new = parameters(new)
    before, now = dict(old_positional + old_keywords), dict(new_positional + new_keywords)
    return (
        list(dict(new_positional))[: len(old_positional)] == list(dict(old_positional))
        and all(name in now and default in (None, now[name]) for name, default in before.items())
        and all(now[name] is not None for name in now.keys() - before.keys())
        and len(new.posonlyargs) <= len(old.posonlyargs)
        and (not old.vararg or bool(new.vararg and len(new_positional) == len(old_positional)))
        and (not old.kwarg or bool(new.kwarg))
    )


def breaks(released, today):
    def kept(old, new):
        return old == new or (old[0] == new[0] == "(" and takes_every_call(old, new))

    found = {name: (old, today.get(name, "missing")) for name, old in released.items()}
    return [f"{name}: was {old}, and is {new}" for name, (old, new) in found.items() if not kept(old, new)]


def test_every_released_name_signature_flag_and_variable_is_kept():
    today = json.loads(subprocess.check_output([sys.executable, HERE / "surface.py"]))
    releases = [json.loads(path.read_text()) for path in HERE.glob("*/surface.json")]
    assert releases
    assert [fault for released in releases for fault in breaks(released, today)] == []


@pytest.mark.parametrize(
    ("old", "new", "broken"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3, **more)", False),
        ("(a, *, b)", "(a=0, b=1)", False),
        ("(a, b=1)", "(a, c=2, b=1)", True),
        ("(a, b=1)", "(a, b=2)", True),
        ("(a, b=1)", "(a, b)", True),
        ("(a, b=1)", "(a, *, b=1)", True),
        ("(a, b=1)", "(x, b=1)", True),
        ("(a, b=1)", "(a, /, b=1)", True),
        ("(a, *, b=1)", "(a)", True),
        ("(a)", "(a, *, b)", True),
        ("(a, *rest)", "(a, b=1, *rest)", True),
        ("(a, **rest)", "(a)", True),
        ("(a)", "attribute", True),
        ("takes 1", "takes 0", True),
        ("is rondel.torch.rank", "()", True),
        ("variable", None, True),
    ],
)
def test_an_addition_is_allowed_and_any_other_change_is_a_break(old, new, broken):
    assert bool(breaks({"name": old}, {"added": "class", **({"name": new} if new else {})})) == broken
