"""Draws the race's results as an SVG bar chart: the fastest peer's time over ours, for each workload.

python -m benchmarks.chart race.json docs/images/race.svg
"""

from __future__ import annotations

import argparse
import json
import math
from html import escape
from pathlib import Path
from typing import Any

from benchmarks.race import Standing, standings

WIDTH, LEFT, RIGHT, TOP, ROW, BAR = 860, 170, 260, 64, 28, 18
INK, FAINT, GRID, WIN, LOSS = "#1f2328", "#59636e", "#d8dee4", "#2f6fde", "#c9561d"


def text(x: float, y: float, words: str, anchor: str = "start", color: str = INK, size: int = 13) -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" fill="{color}" font-size="{size}">{escape(words)}</text>'


def caption(standing: Standing) -> str:
    """The speed-ups over the fastest peer and over eager."""
    shown = {row["contender"]: row["us"] for row in (standing.peer, standing.peers.get("eager", standing.peer))}
    return ", ".join(f"{us / standing.ours['us']:.2f}× {name}" for name, us in shown.items())


def draw(race: dict[str, Any]) -> str:
    bars = [(one.label, one.ratio, caption(one)) for one in standings(race["rows"])]
    if not bars:
        raise ValueError("no workload has times for both fxpasses and a peer")
    largest = max(1.0, *(ratio for _, ratio, _ in bars))
    scale, bottom = (WIDTH - LEFT - RIGHT) / largest, TOP + ROW * len(bars)
    parts = [
        f'<rect width="{WIDTH}" height="{bottom + 32}" fill="white"/>',
        text(16, 26, "Speed-up over the fastest peer, with default options", size=16),
        text(16, 46, "{card}, torch {torch}, Triton {triton}".format(**race), color=FAINT),
    ]
    step = 0.5 if largest < 4 else math.ceil(largest / 8)
    for tick in sorted({1, *(step * i for i in range(int(largest / step) + 1))}):
        x, color = LEFT + tick * scale, FAINT if tick == 1 else GRID
        parts.append(f'<line x1="{x:.1f}" x2="{x:.1f}" y1="{TOP - 4}" y2="{bottom}" stroke="{color}"/>')
        parts.append(text(x, bottom + 18, f"{tick:g}×", "middle", FAINT))
    for index, (workload, ratio, words) in enumerate(bars):
        y, color = TOP + index * ROW, WIN if ratio >= 1 else LOSS
        parts.append(text(LEFT - 10, y + 14, workload, "end"))
        parts.append(f'<rect x="{LEFT}" y="{y}" width="{ratio * scale:.1f}" height="{BAR}" rx="2" fill="{color}"/>')
        parts.append(text(LEFT + max(ratio, 1) * scale + 8, y + 14, words))
    size = f'width="{WIDTH}" height="{bottom + 32}" viewBox="0 0 {WIDTH} {bottom + 32}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="the file that `benchmarks.race --json` wrote")
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()
    try:
        args.chart.write_text(draw(json.loads(args.results.read_text())), encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
