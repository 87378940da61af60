"""The comparison and the flash sale as pictures."""

import math

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from benchmarks.contenders import CONTENDERS, OURS
from benchmarks.tables import COLUMNS

COLOURS = {name: f"C{position}" for position, name in enumerate(CONTENDERS)}
MARKERS = dict(zip(CONTENDERS, "osv^D<>*PX", strict=True))
CEILING = {"color": "black", "linestyle": ":", "label": "length of the run, which caps a wait"}
PANELS = {
    "throughput": "Acquisitions a second (higher is better)",
    "wait_max": "Worst wait (lower is better)",
    "fairness": "Jain fairness (higher is better)",
    "commands": "Redis commands per acquisition (lower is better)",
    "takeover": "Time until the waiter is inside (lower is better)",
}


def draw(results, directory):
    """Write one PNG for each section of the results."""
    directory.mkdir(parents=True, exist_ok=True)
    for row in results.get("rows", []):
        if points := row.get("runs", {}).get("sale"):
            _sale(row["workload"], points).savefig(directory / "load.png", dpi=100)
    sections = {}
    for scenario in results.get("scenarios", []):
        sections.setdefault(scenario["section"], []).append(scenario)
    for section, scenarios in sections.items():
        figure = _lines(scenarios) if section == "sweep" else _bars(*scenarios)
        figure.savefig(directory / f"{section}.png", dpi=100)


def _sale(title, points):
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    offered, served = ([point[key] for point in points] for key in ("offered", "served"))
    top = 1.25 * max(served)
    every = [offered[0] * (top / offered[0]) ** (step / 50) for step in range(51)]
    axes.plot(every, every, color="black", linestyle=":", label="every arrival served")
    axes.plot(offered, served, label=OURS, color=COLOURS[OURS], marker=MARKERS[OURS], linewidth=3)
    for place in zip(offered, served, strict=True):
        axes.annotate(f"{place[1]:.0f}", place, (4, -16), textcoords="offset points")
    axes.set(title=title.replace("`", ""), xscale="log", ylim=(0, top))
    axes.set(xlabel="Arrivals a second", ylabel="Buyers served a second")
    axes.set_xticks(offered, [f"{each:,}" for each in offered])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    return figure


def _lines(scenarios):
    figure = Figure(figsize=(11, 8), layout="constrained")
    figure.suptitle("Contenders for one name")
    sizes = [each["workload"]["processes"] * each["workload"]["tasks"] for each in scenarios]
    keys = ("throughput", "wait_max", "fairness", "commands")
    for axes, key in zip(figure.subplots(2, 2).flat, keys, strict=True):
        for name in scenarios[0]["runs"]:
            values = [each["figures"].get(name, {}).get(key) or math.nan for each in scenarios]
            style = {"linewidth": 3, "zorder": 3} if name == OURS else {"linewidth": 1.2}
            axes.plot(sizes, values, label=name, color=COLOURS[name], marker=MARKERS[name], **style)
        if key == "wait_max":
            axes.plot(sizes, [each["workload"]["seconds"] for each in scenarios], **CEILING)
            axes.legend(handles=axes.lines[-1:], loc="lower right")
        axes.set(title=PANELS[key], xlabel="Contenders", xscale="log")
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.grid(alpha=0.3)
        if key == "fairness":
            axes.set_ylim(0, 1.05)
        elif any(key in figures for each in scenarios for figures in each["figures"].values()):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _, key=key: COLUMNS[key][1](y)))
            axes.yaxis.set_minor_formatter(NullFormatter())
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure


def _bars(scenario):
    keys = ("throughput", "wait_max") if scenario["workload"] else ("takeover",)
    figure = Figure(figsize=(1 + 5 * len(keys), 4), layout="constrained")
    figure.suptitle(scenario["title"])
    names = list(scenario["figures"])
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False).flat, keys, strict=True):
        values = [scenario["figures"][name][key] for name in names]
        bars = axes.barh(names, values, color=[COLOURS[name] for name in names])
        axes.bar_label(bars, [COLUMNS[key][1](value) for value in values], padding=3)
        if key == "wait_max" and max(values, default=0) > 0.9 * scenario["workload"]["seconds"]:
            ceiling = axes.axvline(scenario["workload"]["seconds"], **CEILING)
            figure.legend(handles=[ceiling], loc="outside lower right")
        axes.set(title=PANELS[key], xticks=[])
        axes.margins(x=0.18)
        axes.invert_yaxis()
    return figure
