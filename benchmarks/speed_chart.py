"""Draws the table of speed ratios at the top of docs/benchmarks.md, as docs/speed.png.

python -m benchmarks.speed_chart
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
_ROW = re.compile(
    r"^\| \[(.+?)\]\(#.+?\) \| (.+?) \| \*\*([\d.]+)x\*\* \(([\d.]+) to ([\d.]+)\) \|$", re.MULTILINE
)


def main():
    rows = _ROW.findall((DOCS / "benchmarks.md").read_text(encoding="utf-8"))
    figure = Figure(figsize=(9, 0.8 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for job, peer, *ratios in reversed(rows):
        middle, low, high = map(float, ratios)
        label = f"{job} vs {peer}".replace("`", "")
        axes.barh(label, middle - 1, left=1, xerr=[[middle - low], [high - middle]], color="C0", capsize=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="Speed as a multiple of the peer's: median and range")
    ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20, 50) if axes.get_xlim()[0] <= tick <= axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.grid(axis="x", alpha=0.3)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
