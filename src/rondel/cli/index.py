"""`rondel index`: write index files for TFRecord and tar shards."""

import argparse
import os
from pathlib import Path

from rondel.text.messages import say

_EPILOG = """example:
  rondel index "train/*" -o idx/train
  and then, in Python: rondel.data.TFRecordDataset("train/*", index="idx/train/*")

A tar shard is known by its name: .tar, .tar.gz or .tgz. Give its index to rondel.data.TarDataset.
Other files that hold no TFRecord data are passed over, and existing indexes are replaced.
A damaged shard is named and gets no index. The exit status is then 1."""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rondel index",
        description="Write NAME.idx for each TFRecord or tar shard NAME; for TFRecord, in DALI's format.\n"
        "An index saves each rank from scanning the shards when it starts.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("shards", nargs="+", help="files, folders or patterns; gzip and zlib files too")
    parser.add_argument(
        "-o", "--output", metavar="FOLDER", help="where to write (default: beside each shard)"
    )
    args = parser.parse_args(argv)
    try:
        return _index(args.shards, args.output)
    except (OSError, ValueError) as error:
        say(str(error))
        return 1


def _index(sources: list[str], output: str | None) -> int:
    # These import torch, which `--help` should not wait for.
    from tqdm import tqdm

    from rondel.data import records, tar_index
    from rondel.data.files import DataError, find, some
    from rondel.data.indexes import format_index
    from rondel.data.mapped_files import MappedFiles

    # The shell may have expanded `train/*` to other files too, so only a lone file must be a shard.
    found = [find(source) for source in sources]
    paths = list(dict.fromkeys(path for paths, _ in found for path in paths))
    tars = shards = [path for path in paths if path.lower().endswith(tar_index.SUFFIXES)]
    if tars:
        compressed = tar_index.compressed_among(tars)
        if others := [path for path in paths if not path.lower().endswith((*tar_index.SUFFIXES, ".idx"))]:
            say(f"indexing the tar shards, and passing over {some(others)}")
    else:
        shards, compressed = records.select_shards(paths, named=len(found) == 1 and found[0][1])
    targets: dict[Path, str] = {}
    for shard in shards:
        target = Path(output or os.path.dirname(shard), os.path.basename(shard) + ".idx")
        if targets.setdefault(target, shard) != shard:
            raise DataError(
                f"{targets[target]} and {shard} would share {target}. Index one folder at a time."
            )
    count, faults = 0, []
    with tqdm(total=sum(map(os.path.getsize, shards)), desc="indexing", unit="B", unit_scale=True) as bar:
        for target, shard in targets.items():
            try:
                files = MappedFiles([shard], compressed & {shard})
                index = tar_index.build(files, 0) if tars else format_index(records.scan(files, 0)).encode()
            except DataError as error:
                faults.append(str(error))
            else:
                _write(target, index)
                count += tar_index.count(index) if tars else index.count(b"\n")
            bar.update(os.path.getsize(shard))
    for fault in faults:
        say(fault)
    what = "samples" if tars else "records"
    print(f"Indexed {count} {what} in {len(shards) - len(faults)} of {len(shards)} shards.")
    return 1 if faults else 0


def _write(target: Path, index: bytes) -> None:
    """Write atomically: a job that is reading the index sees the old one or the new one, never a part."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{os.getpid()}.idx")
    try:
        draft.write_bytes(index)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
