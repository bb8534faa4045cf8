import subprocess
import sys
from pathlib import Path

from rondel.cli.index import main


def test_the_command_writes_dali_lines_and_shows_progress(python, write, tmp_path):
    write.file("train/t-0", write.framed([b"", b"abc"])), write.file("train/README", b"not a shard at all")
    command = [*python, Path(sys.executable).with_name("rondel"), "index", "train/*", "-o", "idx/train"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout == "Indexed 2 records in 1 of 1 shards.\n" and "100%" in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.glob("idx/train/*")} == {
        "t-0.idx": "0 16\n16 19\n"
    }


def test_a_damaged_shard_fails_the_command_but_not_the_other_shards(write, tmp_path, capsys):
    paths = [write.file("t-0", write.numbered([1])[:-1]), write.file("t-1", write.numbered([1]))]
    assert main(list(map(str, paths))) == 1
    assert "t-0: record 0 at byte 0 is cut short" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("*.idx")] == ["t-1.idx"]


def test_no_index_overwrites_that_of_another_shard(write, tmp_path, capsys):
    write.file("a/t", write.numbered([1])), write.file("b/t", write.numbered([1, 2]))
    assert main([f"{tmp_path}/*/t", "-o", f"{tmp_path}/idx"]) == 1
    assert "would share" in capsys.readouterr().err and not (tmp_path / "idx").exists()
    assert main([f"{tmp_path}/nothing*"]) == 1
    assert "No files at" in capsys.readouterr().err
