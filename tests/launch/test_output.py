import contextlib
import os
import pty
import random
import re
import sys

from rondel.launch.job_spec import JobSpec
from rondel.launch.output import Output
from rondel.launch.screen import MAX_LINE, Pane


def displayed(data):
    """The rows that a terminal shows in the end."""
    rows, row, column = [""], 0, 0
    for piece in re.findall(r"\x1b\[[?\d]*[A-Za-z]|.", data, re.S):
        if piece == "\r":
            column = 0
        elif piece == "\n":
            row += 1
            rows += [""] * (row == len(rows))
        elif piece == "\x1b[A":
            row -= 1
        elif piece == "\x1b[J":
            rows[row:] = [rows[row][:column]]
        elif len(piece) == 1:
            rows[row] = rows[row][:column].ljust(column) + piece + rows[row][column + 1 :]
            column += 1
    return [text.rstrip() for text in rows if text.strip()]


def test_lines_stay_whole_however_the_output_is_cut(capsys):
    rng = random.Random(0)
    output = Output(JobSpec([], ["h"] * 3))
    lines = [[f"é{rank}" * rng.randrange(40) for _ in range(200)] for rank in range(3)]
    left = {rank: rng.choice(["\n", "\r\n"]).join([*lines[rank], "last"]).encode() for rank in range(3)}
    while ranks := [rank for rank in left if left[rank]]:
        rank, size = rng.choice(ranks), rng.randint(1, 300)
        output.feed(rank, "stdout", left[rank][:size])
        left[rank] = left[rank][size:]
    for rank in range(3):
        output.end(rank)
    shown = capsys.readouterr().out.splitlines()
    for rank in range(3):
        prefix = f"[{rank}]<stdout>:"
        assert [line.removeprefix(prefix) for line in shown if line.startswith(prefix)] == [
            *lines[rank],
            "last",
        ]


def test_in_a_log_no_line_overwrites_another_ranks_bar(capsys):
    output = Output(JobSpec([], ["h"] * 2))
    output.feed(0, "stderr", b"\r 10%\r 50%")
    output.feed(1, "stderr", b"hi\n")
    output.feed(0, "stderr", b"\r100%\n")
    want = "[0]<stderr>: 10%\r\n[1]<stderr>:hi\n[0]<stderr>: 50%\r[0]<stderr>:100%\n"
    assert capsys.readouterr().err == want


def test_output_with_no_line_end_is_not_held_for_ever(capsys):
    Output(JobSpec([], ["h"])).feed(0, "stdout", b"x" * (MAX_LINE + 1))
    assert capsys.readouterr().out.count("x") == MAX_LINE + 1


def test_nested_bars_keep_their_rows():
    pane = Pane()
    assert pane.feed(b"\router 0\n\rinner 0\x1b[A") + pane.settle() + pane.settle() == []
    assert pane.feed(b"\n\rinner 1\x1b[A\router 1") == []
    assert pane.live() == [b"outer 1", b"inner 1"]
    assert pane.feed(b"\n\r       \x1b[A\router 2\ndone\n") == [b"outer 2", b"done"]


def test_each_ranks_bar_ends_as_one_row_of_a_terminal(launcher, script):
    body = """
        for step in range(4):
            print(f"\\rbar {rank} at {step}", end="", file=sys.stderr)
            print(f"loss {rank} {step}")
            meet(step)
            time.sleep(0.06)
        print(file=sys.stderr)
    """
    ours, theirs = pty.openpty()
    job = launcher.start(
        "-np", 2, sys.executable, script(body), stdout=theirs, stderr=theirs, env={"TERM": "xterm"}
    )
    os.close(theirs)
    data = b""
    with contextlib.suppress(OSError), open(ours, "rb", 0) as terminal:  # EIO once the launcher has ended
        while more := terminal.read(4096):
            data += more
    assert job.wait() == 0
    want = [f"[{rank}]<stdout>:loss {rank} {step}" for rank in range(2) for step in range(4)]
    want += [f"[{rank}]<stderr>:bar {rank} at 3" for rank in range(2)]
    assert sorted(displayed(data.decode())) == sorted(want)


def test_output_files_are_numbered_to_one_width_and_carry_the_time(launcher, tmp_path):
    line = "-np", 11, "--output-filename", "logs", "-prefix-timestamp", "sh", "-c", "echo out; printf err >&2"
    result = launcher.run(*line)
    stamp = r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}"
    assert re.fullmatch(stamp + r"\[3\]<stderr>:err\n", (tmp_path / "logs/rank.03/stderr").read_text())
    assert (tmp_path / "logs/rank.10/stdout").read_text() in result.stdout.splitlines(keepends=True)


def test_without_a_prefix_a_ranks_output_can_be_parsed(launcher):
    result = launcher.run("-np", 2, "--no-prefix", "sh", "-c", "echo {}; echo note >&2")
    assert (result.stdout, result.stderr) == ("{}\n" * 2, "note\n" * 2)


def test_an_unwritable_output_directory_stops_the_job_before_it_starts(launcher, tmp_path):
    (tmp_path / "file").touch()
    result = launcher.run("-np", 1, "--output-filename", "file", "touch", "ran")
    assert (result.returncode, "cannot write output to" in result.stderr) == (1, True)
    assert not (tmp_path / "ran").exists()
