"""Writes a profile as one HTML page that needs no other file, no network and no script."""

import html
import io
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rondel.profile.verdicts import PHASES, TIMES, Profile
from rondel.text.tables import who

_MOST_ROWS, _MOST_LABELS = 128, 4
_COLOURS = "#e69f00", "#c8d3dc", "#0072b2", "#cc79a7", "#009e73"  # by phase; apart for the colour-blind too
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{command}</title>
<style>
body {{font: 15px/1.5 sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere}}
h1 {{font-size: 1.2em}} svg {{width: 100%; height: auto; margin-top: 1em}}
table {{border-collapse: collapse}}
td, th {{padding: 0.1em 0.8em; text-align: right; border-bottom: 1px solid #ddd}}
</style>
<h1>{command}</h1><p>{title}.</p><p><strong>{verdict}</strong></p><table>{rows}</table>{figure}</html>
"""


def check(path: str) -> None:
    """Raises ValueError now, and not after the run."""
    if not find_spec("matplotlib"):
        raise ValueError("the profile's page needs matplotlib. Install it with: pip install matplotlib")
    folder = os.path.join(os.path.dirname(path), "")  # with a slash, a file does not pass for it
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise ValueError(
            f"cannot write the profile to {path}. Name a file in a folder that you may write to."
        )


def write(
    path: str, title: str, profile: Profile, histories: Mapping[int, Sequence[Sequence[float]]]
) -> None:
    """`histories` are those of `Record.history`."""
    rows = [
        "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for index, row in enumerate(profile.rows())
        for tag in ["td" if index else "th"]
    ]
    size, hosts = len(profile.hosts), len(set(profile.hosts))
    words = {
        "command": " ".join(sys.argv)[:200],
        "title": f"{size:,} rank{'s' * (size > 1)} on {hosts:,} host{'s' * (hosts > 1)}: {title}",
        "verdict": profile.verdict().text,
    }
    escaped = {name: html.escape(text) for name, text in words.items()}
    text = _PAGE.format(
        **escaped, rows="".join(rows), figure=_figure(profile, histories) if histories else ""
    )
    Path(path).write_text(text, "utf-8", "backslashreplace")


def _resample(size: int, histories: Mapping[int, Sequence[Sequence[float]]]) -> tuple[Any, Any, Any]:
    """The columns' edges in seconds, their steps, and their seconds by rank, phase and column."""
    import numpy as np

    longest = np.array(max(histories.values(), key=lambda points: points[-1][0]))
    times = np.full((size, len(TIMES), len(longest) - 1), np.nan)
    for rank, history in histories.items():
        steps, *totals = np.array(history).T
        times[rank] = np.diff([np.interp(longest[:, 0], steps, each, right=np.nan) for each in totals])
    least = np.nanmin(times[:, -1], axis=0)  # as in Profile
    times[:, PHASES.index("moving")] += least
    times[:, PHASES.index("waiting")] += times[:, -1] - least
    return longest[:, 1:].sum(axis=1), np.diff(longest[:, 0]), times[:, :-1]


def _figure(profile: Profile, histories: Mapping[int, Sequence[Sequence[float]]]) -> str:
    import matplotlib
    import numpy as np
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    size = len(profile.hosts)
    edges, steps, times = _resample(size, histories)
    own = times[:, [PHASES.index(name) for name in ("data", "computing", "checkpoints")]].sum(axis=1)
    late = 100 * (own - np.nanquantile(own, 0.25, axis=0, method="lower")) / np.diff(edges).clip(1e-9)
    # A row shows the latest of its ranks, so that one rank in a thousand is still a few pixels high.
    starts = np.arange(0, size, group := -(-size // _MOST_ROWS))
    with matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False, "text.usetex": False}):
        figure = Figure((10, 6 + 2.5 * (size > 16)), layout="constrained")
        top, bottom = figure.subplots(2, sharex=True, height_ratios=[1, 1 + (size > 16)])
        means = np.nanmean(times, axis=0) / steps * 1e3
        top.stackplot(edges, np.c_[means, means[:, -1]], labels=PHASES, colors=_COLOURS, step="post")
        top.set(title="Step time, as the mean over ranks", ylabel="ms")
        top.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, reverse=True)
        cells = edges, np.r_[starts, size] - 0.5, np.fmax.reduceat(late, starts)
        mesh = bottom.pcolormesh(*cells, cmap="Reds", vmin=0, vmax=100, rasterized=True)
        bottom.set(xlabel="seconds since the first step", ylabel="rank", ylim=(size - 0.5, -0.5))
        bottom.set_title("Who is late" + f" (a row is the latest of {group} ranks)" * (group > 1))
        bottom.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        named: list[int] = []
        for rank in profile.verdict().ranks:
            if len(named) < _MOST_LABELS and all(abs(rank - other) > size / 25 for other in named):
                named.append(rank)
        labels = [who([rank], profile.hosts)[:40] for rank in named]
        bottom.secondary_yaxis("right").set_yticks(named, labels)
        label = "loading, computing and saving beyond that of the faster ranks, in % of the step"
        figure.colorbar(mesh, ax=bottom, location="bottom", label=label, aspect=60)
        figure.savefig(svg := io.StringIO(), format="svg", dpi=150)
    return svg.getvalue()[svg.getvalue().index("<svg") :]
