"""`rondel checkpoint`: list checkpoints, or export one for `torch.load`."""

import argparse
import os
import time
from pathlib import Path

from rondel.text.messages import say

_EPILOG = """examples:
  rondel checkpoint saved
  rondel checkpoint saved --export state.pt                   the newest whole one
  rondel checkpoint saved/commit-000000120.ckpt --export weights.pt --only model

The list checks every checksum. Its exit status is 1 if a checkpoint is damaged."""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rondel checkpoint",
        description="List the checkpoints that state.commit() has written, or export one.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("path", help="a job's --checkpoint-dir, or one checkpoint in it")
    parser.add_argument("--export", metavar="FILE", type=_target, help="write a file for torch.load")
    parser.add_argument("--only", metavar="NAME", help="export one value of the state, such as `model`")
    args = parser.parse_args(argv)
    if args.only and not args.export:
        parser.error("--only needs --export")
    from rondel.elastic import CheckpointError  # this imports torch, which `--help` should not wait for

    try:
        return _export(args.path, args.export, args.only) if args.export else _list(args.path)
    except (CheckpointError, OSError, ValueError) as error:
        say(str(error))
        return 1


def _target(given: str) -> Path:
    path = Path(given).resolve()
    if not (path.is_file() if path.exists() else path.parent.is_dir()):
        raise argparse.ArgumentTypeError(f"{given} is not a plain file in a directory that exists")
    if path.match("commit-*.ckpt"):
        raise argparse.ArgumentTypeError(f"{given} is a checkpoint's name. Use another, such as state.pt")
    return path


def _list(given: str) -> int:
    from rondel.elastic import checkpoint, folder, reading

    entries, damaged = reading.find(given), False
    width = max(len(entry.path.name) for entry in entries)
    print(f"{'checkpoint':{width}}  {'written':19}  {'MB':>9}  ranks  holds")
    for _, path, finite in reversed(entries):
        try:
            size = sum(each.stat().st_size for each in (path.iterdir() if path.is_dir() else [path]))
            written = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(path.stat().st_mtime))
            if path.is_dir():
                folder.verify(path)
            found = reading.read(path)
            ranks, holds = str(len(found.random)), ", ".join(found.values) + " (not finite)" * (not finite)
        except FileNotFoundError:  # a running job has just removed it
            continue
        except checkpoint.CorruptCheckpoint as error:
            damaged, ranks, holds = True, "", str(error).removeprefix(f"{path} is ")
        print(f"{path.name:{width}}  {written}  {size / 1e6:9.1f}  {ranks:>5}  {holds}", flush=True)
    return int(damaged)


def _export(given: str, target: Path, only: str | None) -> int:
    import torch

    from rondel.elastic import load

    values = load(given)
    if only and only not in values:
        raise ValueError(f"the checkpoint has no {only!r}. It holds {', '.join(values)}.")
    draft = target.with_name(f".{os.getpid()}.{target.name}")
    try:
        with draft.open("wb") as file:
            torch.save(values[only] if only else values, file)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    print(f"Exported {only or ', '.join(values)} to {target}.")
    if others := torch.serialization.get_unsafe_globals_in_checkpoint(target):
        print(f"It holds {', '.join(sorted(others))}, so pass weights_only=False to torch.load.")
    return 0
