"""Puts mismatches and deadlocks into words."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from rondel.agreement import events
from rondel.agreement.deadlock import Waits
from rondel.agreement.events import Key, Spec
from rondel.errors import name_ranks
from rondel.text.tables import table


def title(key: Key, kind: str) -> str:
    members, space, name = key
    kind = f"recv{events.ANY_SOURCE}" if space.endswith(events.ANY_SOURCE) else kind
    return kind + (f' "{name}"' if name else "") + (f" among {name_ranks(members)}" if members else "")


def _tensor(described: Sequence[Any], note: bytes, index: int) -> str:
    if index >= len(described):
        return "no tensor"
    dtype, device, shape, *label = described[index]
    sizes = [events.decode_note(note)[0][index] if size == -1 else size for size in shape]
    return " ".join(
        [*(f"{name}:" for name in label), dtype, str(sizes), *([] if device == "cpu" else [device])]
    )


def _differ(values: Sequence[Any]) -> bool:
    return values.count(values[0]) < len(values)


def mismatch(
    key: Key,
    specs: Mapping[int, Spec],
    notes: Mapping[int, bytes],
    lines: Mapping[int, str],
    hosts: Sequence[str],
) -> str:
    variants = {id(spec): spec for spec in specs.values()}  # equal specs are mostly one object
    kinds, options, tensors = zip(*variants.values(), strict=True)
    most, other_kinds, other_options = max(map(len, tensors)), _differ(kinds), _differ(options)
    index = next((i for i in range(most) if _differ([each[i : i + 1] for each in tensors])), 0)

    @cache
    def passed(variant: int, note: bytes) -> str:
        kind, given, described = variants[variant]
        words = [kind] if other_kinds else []
        words += [f"tensor {index + 1} of {len(described)},"] if most > 1 else []
        words += [_tensor(described, note, index)] if described else []
        words += [f"{name}={value}" for name, value in given.items()] if other_options else []
        return " ".join(words)

    if other_kinds:
        fix = "Make the same collective calls, in the same order, on every rank."
    elif other_options:
        fix = "Pass the same options on every rank."
    elif kinds[0] == "allreduce":
        fix = "Pass the same shape, type and device on every rank, or use allgather for sizes that differ."
    else:
        fix = "Pass tensors of matching shape, type and device on every rank."
    rows = {rank: (passed(id(spec), notes[rank]), lines.get(rank, "")) for rank, spec in specs.items()}
    return f"ranks disagree on {title(key, specs[min(specs)][0])}.\n{table(rows, hosts)}\n{fix}"


def deadlock(waits: Waits, hosts: Sequence[str]) -> str:
    named = cache(title)
    rows = {rank: (named(wait.key, wait.kind), wait.line) for rank, wait in waits.items()}
    return (
        f"ranks wait for each other in different calls.\n{table(rows, hosts)}\n"
        "Make each collective call on every rank, with the same name. Look for one inside `if rank == ...`, "
        "or for ranks with different numbers of batches, which hvd.join() allows."
    )
