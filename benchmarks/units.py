"""Figures as text, to about three digits."""


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def rate(value):
    return f"{number(value)}/s"


def ratio(value):
    return f"{number(value)}x"


def percent(value):
    return f"{number(value * 100)}%"


def fraction(value):
    return "n/a" if value is None else f"{value:.3f}"


def seconds(value):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if value >= size:
            return f"{number(value / size)} {unit}"
    return f"{number(value / 1e-9)} ns"
