"""The tables, the ratios and the headline plot of a report."""

from statistics import geometric_mean

from rondel.bench.display import colour, curves, figure_text, grouped, size_text, table

CALLS = {"rondel hvd": "rondel: hvd.allreduce_", "rondel": "rondel: dist.all_reduce"}
STEPS = {"rondel hvd": "rondel: DistributedOptimizer", "rondel": "rondel: DDP", "Gloo": "Gloo: DDP"}
CEILING = "barrier only"


def allreduces(report, wanted=True):
    return [each for each in report["collectives"] if (each["collective"] == "allreduce") == wanted]


def times(results):
    """Seconds by case, then by library."""
    cases = {}
    for each in results:
        case = each.get("model") or f"{each['collective']} {size_text(each['bytes'])}".removeprefix(
            "allreduce "
        )
        cases.setdefault(case, {})[each["library"]] = each["seconds"]
    return cases


def speeds(cases, ours, peer):
    return {case: row[peer] / row[ours] for case, row in cases.items() if peer in row}


def ratios(report):
    """For each peer that was measured: what is compared, and rondel's speed over the peer's by case."""
    reduced, others, steps = map(times, (allreduces(report), allreduces(report, False), report["training"]))
    for what, cases, ours in (
        ("hvd.allreduce_", reduced, "rondel hvd"),
        ("dist.all_reduce", reduced, "rondel"),
        ("other collectives", others, "rondel"),
        ("DistributedOptimizer", steps, "rondel hvd"),
        ("DDP on rondel", steps, "rondel"),
    ):
        for peer in dict.fromkeys(name for row in cases.values() for name in row if name not in CALLS):
            yield f"{what} over {peer}", speeds(cases, ours, peer)


def summary(found):
    worst, best = min(found, key=found.get), max(found, key=found.get)
    extremes = (f"{found[case]:.2f} ({case})" for case in (worst, best))
    return [f"{geometric_mean(found.values()):.2f}", *extremes]


def footprint(costs):
    size = size_text(costs["bytes"])
    return [
        [f"peak memory of init and an allreduce of {size}", f"{costs['allreduce'] / 1e6:.2f} MB"],
        [f"memory beyond {size} of gradients", f"{costs['training'] / 1e6:.2f} MB"],
        [f"growth of memory over {costs['steps']:,} steps", f"{costs['growth'] / 1e6:.2f} MB"],
        ["an idle rank's share of a core", f"{costs['idle']:.2%}"],
    ]


def tables(report):
    for title, results, scale, names in (
        ("Allreduce, µs", allreduces(report), 1e6, CALLS),
        ("Other collectives through torch.distributed, µs", allreduces(report, False), 1e6, {}),
        ("Training step, ms", report["training"], 1e3, STEPS),
    ):
        if results:
            header = ["", *(names.get(name, name) for name in grouped(results, "library"))]
            rows = times(results).items()
            yield table(
                title, header, ([case, *(figure_text(t * scale) for t in row.values())] for case, row in rows)
            )
    if rows := [[measure, *summary(found)] for measure, found in ratios(report)]:
        yield table("rondel's speed over its peers'", ["", "geometric mean", "lowest", "highest"], rows)
    if report["memory"]:
        yield table("What a rank costs", ["", "worst rank"], footprint(report["memory"]))


def plot(report, path):
    from matplotlib.figure import Figure

    figure = Figure((11.5, 4.6), layout="constrained")
    panels = [
        (draw, rows)
        for draw, rows in ((draw_calls, allreduces(report)), (draw_steps, report["training"]))
        if rows
    ]
    for index, (draw, results) in enumerate(panels):
        draw(figure.add_subplot(1, len(panels), index + 1), results)
    note = "{ranks} ranks on {cpu}, one thread each, torch {torch}; medians, with the libraries taking turns"
    note += "" if "Horovod" in report["absent"] else "; Horovod on the torch that it was built for"
    figure.supxlabel(note.format(**report), fontsize=9, color="0.4")
    figure.savefig(path, dpi=130)


def draw_calls(axes, results):
    curves(axes, results, "seconds", 1e6)
    axes.set_title("Allreduce: lower is faster", loc="left", weight="bold")
    axes.set_ylabel("microseconds")
    lines, names = axes.get_legend_handles_labels()
    axes.legend(
        lines,
        [CALLS.get(name, name) for name in names],
        frameon=False,
        loc="lower right",
        borderaxespad=0,
        fontsize=9,
    )


def draw_steps(axes, results):
    cases = times(results)
    names = [name for name in grouped(results, "library") if name != CEILING]
    width = 0.84 / len(names)
    for index, name in enumerate(names):
        places = [case + (index + 0.5) * width - 0.42 for case in range(len(cases))]
        shares = [100 * speed for speed in speeds(cases, name, CEILING).values()]
        bars = axes.bar(places, shares, width * 0.92, color=colour(name), label=STEPS.get(name, name))
        axes.bar_label(
            bars, fmt="%.0f", label_type="edge", padding=-13, color="white", weight="bold", fontsize=9
        )
    axes.axhline(100, color="0.3", linewidth=1, linestyle="--")
    axes.set_xticks(range(len(cases)), cases)
    axes.set(ylabel=f"% of the speed with a {CEILING}", ylim=(0, 122), yticks=range(0, 101, 20))
    axes.set_title("Training step: higher is faster", loc="left", weight="bold")
    axes.legend(frameon=False, ncols=2, loc="upper center", fontsize=9, borderaxespad=0)
    axes.spines[["top", "right"]].set_visible(False)
