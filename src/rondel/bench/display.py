"""Tables and plots of a report."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Report = dict[str, Any]

_COLOURS = {"rondel": "#0b6fb8", "rondel hvd": "#5ab4e5", "Gloo": "#e69f00", "Horovod": "#cc79a7"}
_COLOURS["NCCL"] = "#009e73"
_OTHER_COLOUR = "#4d4d4d"  # MPI, whose name is its library's


def size_text(size: int) -> str:
    for unit, name in (10**9, "GB"), (1 << 30, "GiB"), (10**6, "MB"), (1 << 20, "MiB"), (1 << 10, "KiB"):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size:,} B"


def figure_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown, aligned so that it reads well in a terminal too."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    cells = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines)
    return "\n".join(["", title, "", *(f"| {' | '.join(line)} |" for line in cells)])


def heading(report: Report) -> str:
    text = "rondel {rondel}, torch {torch}; ranks: {ranks}, hosts: {hosts}; {transport} on {interface}; "
    gpus = f" on {', '.join(dict.fromkeys(report['gpus']))}" if "gpus" in report else ""
    absent = "".join(f"\n{name} is absent: {why}." for name, why in report["absent"].items())
    return f"{text.format(**report)}float32{gpus}, medians.{absent}"


def grouped(results: Iterable[dict[str, Any]], key: str) -> dict[Any, list[dict[str, Any]]]:
    groups: dict[Any, list[dict[str, Any]]] = {}
    for result in results:
        groups.setdefault(result[key], []).append(result)
    return groups


def _figures(results: list[dict[str, Any]]) -> Iterator[str]:
    for each in results:
        yield from map(figure_text, (each["seconds"] * 1e6, each["algbw"], each["busbw"]))


def bandwidth_tables(report: Report) -> str:
    tables = []
    for kind, results in grouped(report["collectives"], "collective").items():
        header = ["size"]
        for name in grouped(results, "library"):
            header += f"{name} µs", "algbw", "busbw"
        rows = [[size_text(size), *_figures(row)] for size, row in grouped(results, "bytes").items()]
        tables.append(table(f"{kind} (algorithm and bus bandwidth in GB/s)", header, rows))
    return "\n".join(tables)


def colour(library: str) -> str:
    return _COLOURS.get(library, _OTHER_COLOUR)


def curves(axes: Any, results: list[dict[str, Any]], field: str, scale: float = 1) -> None:
    """One line for each library, over the sizes."""
    for name, line in grouped(results, "library").items():
        points = [each["bytes"] for each in line], [each[field] * scale for each in line]
        axes.loglog(*points, "o-", color=colour(name), label=name, linewidth=2, markersize=4)
    sizes = list(grouped(results, "bytes"))
    axes.set_xticks(sizes, [size_text(size).replace(" ", "\n") for size in sizes])
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}")
    axes.minorticks_off()
    axes.grid(color="0.9")
    axes.spines[["top", "right"]].set_visible(False)


def plot(report: Report, path: str) -> None:
    from matplotlib.figure import Figure

    kinds = grouped(report["collectives"], "collective")
    rows, columns = -(-len(kinds) // 3), min(3, len(kinds))
    figure = Figure((1 + 4.4 * columns, 3.8 * rows), layout="constrained")
    field, label = ("busbw", "bus") if report["ranks"] > 1 else ("algbw", "algorithm")
    for index, (kind, results) in enumerate(kinds.items()):
        axes = figure.add_subplot(rows, columns, index + 1, title=kind, ylabel=f"{label} bandwidth, GB/s")
        curves(axes, results, field)
    figure.axes[0].legend(frameon=False)
    figure.suptitle("ranks: {ranks}, hosts: {hosts}, {transport}".format(**report))
    figure.savefig(path, dpi=130)
