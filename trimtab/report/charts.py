"""Charts as SVG images in data URIs. Unlike inline SVG, an image cannot run a script.

A function that is given nothing to plot returns None, which the page leaves out.
"""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from textwrap import shorten
from typing import Any, NamedTuple

import numpy as np

from trimtab.terminal import inert

BLUE, ORANGE, GREEN, GREY = "#2563c9", "#d9731a", "#1a8a5a", "#8a93a3"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "trimtab",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c9ced8",
    "axes.labelcolor": "#5a6475",
    "xtick.color": "#5a6475",
    "ytick.color": "#5a6475",
    "grid.color": "#eceef3",
    "axes.axisbelow": True,
    "legend.frameon": False,
}
_MOST_POINTS, _SMOOTHED_FROM = 400, 20
_DECADE, _NAMED_DOTS = 10, 30


class Chart(NamedTuple):
    title: str
    image: str
    is_wide: bool = False


class Bar(NamedTuple):
    label: str
    value: float
    interval: Sequence[float] | None
    colour: str = BLUE


class Dot(NamedTuple):
    x: float | str
    y: float
    label: str
    is_allowed: bool
    is_best: bool


@contextmanager
def _drawing(image: list[str], width: float = 4.6, height: float = 2.7) -> Iterator[Any]:
    import matplotlib.style
    from matplotlib.figure import Figure

    # The browser draws the text, so a glyph that matplotlib's own font lacks is no loss.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        figure, text = Figure((width, height), layout="constrained"), io.BytesIO()
        yield figure.subplots()
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    image.append("data:image/svg+xml;base64," + base64.b64encode(text.getvalue()).decode())


def curves(title: str, series: Mapping[str, Sequence[tuple[float, float]]], x_label: str = "Step") -> Chart | None:
    """A long series is drawn faintly, under its running mean."""
    if not (series := {name: points for name, points in series.items() if points}):
        return None
    with _drawing(image := list[str]()) as axes:
        for (name, points), colour in zip(series.items(), (BLUE, ORANGE, GREEN, GREY), strict=False):
            # Averaging neighbouring points keeps a long run's page small.
            parts = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
            x, y = np.array([part.mean(0) for part in parts]).T
            if is_long := len(x) >= _SMOOTHED_FROM:
                axes.plot(x, y, color=colour, alpha=0.25, linewidth=1)
                window = np.ones(len(x) // _SMOOTHED_FROM * 2 + 1)
                y = np.convolve(y, window, "same") / np.convolve(np.ones(len(y)), window, "same")
            style = "none" if len(x) == 2 else "-"  # With only a start and an end, a line would mislead.
            marker = None if is_long else "o"
            axes.plot(x, y, color=colour, label=inert(name), marker=marker, markersize=4, linestyle=style)
        axes.set_xlabel(x_label)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(axis="y")
        if len(series) > 1:
            axes.legend()
    return Chart(title, image[0])


def histogram(title: str, values: Sequence[float], x_label: str, *, higher_is_better: bool = True) -> Chart | None:
    """Zero is the edge of a bin, so that each bar is of one sign."""
    if not values:
        return None
    with _drawing(image := list[str]()) as axes:
        low, high = min(0, *values), max(0, *values)
        width = (high - low) / 24 or 1
        edges = width * np.arange(np.floor(low / width), np.floor(high / width) + 2)
        colours = [BLUE if (edge >= 0) == higher_is_better else ORANGE for edge in edges[:-1]]
        axes.bar(edges[:-1], np.histogram(values, edges)[0], 0.92 * width, align="edge", color=colours)
        axes.axvline(0, color=GREY, linewidth=1)
        axes.set(xlabel=x_label, ylabel="Rows")
        axes.yaxis.get_major_locator().set_params(integer=True)
        axes.grid(axis="y")
    return Chart(title, image[0])


def histograms(title: str, series: Mapping[str, Sequence[float]], x_label: str) -> Chart | None:
    """Two overlaid histograms. Each shows shares of its own series, so that a short one can still be seen."""
    if not (every := [value for values in series.values() for value in values]):
        return None
    with _drawing(image := list[str]()) as axes:
        edges = np.histogram_bin_edges([0, *every], 24)
        for (name, values), colour in zip(series.items(), (BLUE, ORANGE), strict=True):
            if values:
                shares = np.histogram(values, edges)[0] / len(values)
                axes.stairs(shares, edges, fill=True, color=colour, alpha=0.55, label=f"{name} ({len(values):,})")
        axes.axvline(0, color=GREY, linewidth=1)
        axes.set(xlabel=x_label, ylabel="Share")
        axes.grid(axis="y")
        axes.legend()
    return Chart(title, image[0])


def bars(title: str, entries: Sequence[Bar], x_label: str) -> Chart | None:
    if not entries:
        return None
    with _drawing(image := list[str](), 9.4, 0.7 + 0.3 * len(entries)) as axes:
        for at, bar in enumerate(entries):
            axes.barh(at, bar.value, 0.62, color=bar.colour, alpha=0.85)
            if bar.interval:
                axes.plot(bar.interval, [at, at], color="#1c2330", linewidth=1.2, marker="|")
        axes.set_yticks(range(len(entries)), [shorten(inert(bar.label), 70, placeholder="…") for bar in entries])
        axes.axvline(0, color=GREY, linewidth=1)
        axes.set(xlabel=x_label, ylim=(len(entries) - 0.4, -0.6))
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")
    return Chart(title, image[0], is_wide=True)


def scatter(title: str, dots: Sequence[Dot], x_label: str, limits: Sequence[float]) -> Chart:
    """A dot that is not allowed is hollow, and each limit is a dashed line."""
    from matplotlib.ticker import LogLocator

    with _drawing(image := list[str]()) as axes:
        numbers = [x for x in (*(dot.x for dot in dots), *limits) if not isinstance(x, str)]
        if numbers and 0 < _DECADE * min(numbers) <= max(numbers):
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if max(numbers) < 1e3 * min(numbers) else (1,)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        elif not any(isinstance(dot.x, str) for dot in dots):
            axes.locator_params(axis="x", nbins=4)  # A learning rate's labels are long.
        for dot in dots:
            colour = ORANGE if dot.is_best else BLUE if dot.is_allowed else GREY
            axes.plot([dot.x], [dot.y], "o", color=colour, markerfacecolor=colour if dot.is_allowed else "none")
            if len(dots) <= _NAMED_DOTS or dot.is_best:
                axes.annotate(dot.label, dot[:2], (4, 4), textcoords="offset points", fontsize=8, color=colour)
        for limit in limits:
            axes.axvline(limit, color=GREY, linestyle="--", linewidth=1)
        axes.set_xlabel(inert(x_label))
        axes.margins(0.1)
        axes.grid(axis="y")
    return Chart(title, image[0])
