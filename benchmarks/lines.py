"""The lines of the results table. A line may carry a target, which is shown only on request."""

import operator

from benchmarks.units import rate, ratio

COMPARISONS = {
    ">=": operator.ge,
    ">": operator.gt,
    "<=": operator.le,
    "<": operator.lt,
    "=": operator.eq,
}


def line(what, figures, value, show, comparison=None, bound=None, goal=None):
    """`bound` must be reached, and `goal` is hoped for. Without a comparison it only informs."""
    target = None
    if comparison:
        target = f"{comparison} {show(bound)}" + (f", goal {show(goal)}" if goal else "")
    return {
        "measure": what,
        "figures": figures,
        "value": value,
        "result": show(value),
        "target": target,
        "met": value is not None and COMPARISONS[comparison](value, bound) if comparison else None,
    }


def faster(peer, ours, theirs, bound=None, goal=None, what="throughput"):
    ours, theirs = ours["throughput"], theirs["throughput"]
    figures = f"{rate(ours)} vs {rate(theirs)}"
    return line(f"{what} vs {peer}", figures, ours / theirs, ratio, bound and ">=", bound, goal)
