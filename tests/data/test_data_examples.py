import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("name", "held_out"), [("tfrecord_classifier", 64), ("video_classifier", 96)])
def test_the_example_learns_on_two_ranks(python, name, held_out):
    script = Path(__file__).parents[2] / "examples" / f"{name}.py"
    command = [Path(sys.executable).with_name("horovodrun"), "-np", "2", *python, script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr
    right, total = map(int, re.findall(r"(\d+) of (\d+) validation", done.stdout)[-1])
    assert 0.9 * held_out <= right <= total == held_out
