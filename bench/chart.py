"""Draws each case's speed-up over the peer as an SVG, from the results.json of run.py and the stock.jsonl of stock.py.

python bench/chart.py build/workloads/results.json build/stock/stock.jsonl --output docs/speed.svg
"""

import argparse
import json
import math
from pathlib import Path
from xml.etree import ElementTree

from run import Rows, add_peer, best_time, is_within_bound

WIDTH, ROW, TOP, BOTTOM = 760, 22, 58, 10
NAMES_END, PLOT_START, PLOT_END = 170, 222, 590
# Middle tones on no background, which show on a light page and on a dark one, whatever the reader's system prefers.
INK, FASTER, SLOWER = "#747d88", "#3583e0", "#d9772b"


def read_results(path: Path) -> Rows:
    if path.suffix != ".jsonl":
        return dict(json.loads(path.read_text()))
    rows: Rows = {}
    for figures in map(json.loads, path.read_text().splitlines()):
        rows.setdefault(figures.pop("case"), {}).update(figures)
    return {case: row for case, row in rows.items() if "microseconds" in row}


def add(parent: ElementTree.Element, tag: str, text: str | None = None, **attributes: object) -> None:
    written = {name.replace("_", "-"): f"{x:.1f}" if isinstance(x, float) else str(x) for name, x in attributes.items()}
    ElementTree.SubElement(parent, tag, written).text = text


def draw(rows: Rows, title: str) -> ElementTree.Element:
    """The scale is logarithmic, and bars start at the peer's speed, so a loss points the other way."""
    speedups = {case: row["peer"] / row["microseconds"] for case, row in rows.items()}
    least = min(math.floor(math.log2(min(speedups.values()))), 0)
    most = max(math.ceil(math.log2(max(speedups.values()))), 1)
    height = TOP + ROW * len(rows) + BOTTOM

    def x_of(speedup: float) -> float:
        return PLOT_START + (PLOT_END - PLOT_START) * (math.log2(speedup) - least) / (most - least)

    frame = {"width": str(WIDTH), "height": str(height), "viewBox": f"0 0 {WIDTH} {height}", "role": "img"}
    style = {"font-family": "system-ui, sans-serif", "font-size": "13", "fill": INK}
    svg = ElementTree.Element("svg", frame | style, xmlns="http://www.w3.org/2000/svg")
    add(svg, "title", title)
    add(svg, "text", title, x=8, y=20, font_size=15, font_weight=600)
    add(svg, "text", "µs: Precast / peer", x=WIDTH - 8, y=TOP - 10, text_anchor="end")
    for power in range(least, most + 1):
        x = x_of(2.0**power)
        add(svg, "line", x1=x, x2=x, y1=TOP - 4, y2=height - BOTTOM, stroke=INK, opacity="0.25" if power else "1")
        add(svg, "text", f"{2.0**power:g}×", x=x, y=TOP - 10, text_anchor="middle")
    for place, (case, speedup) in enumerate(speedups.items()):
        top, (left, right), wins = TOP + ROW * place, sorted([x_of(1), x_of(speedup)]), speedup >= 1
        line, color = top + 15, FASTER if wins else SLOWER
        add(svg, "text", case, x=NAMES_END, y=line, text_anchor="end")
        add(svg, "rect", x=left, y=top + 3, width=right - left, height=ROW - 6, rx=2, fill=color)
        label = f"{speedup:.2f}×" if speedup < 10 else f"{speedup:.0f}×"
        x, anchor = (right + 5, "start") if wins else (left - 5, "end")
        add(svg, "text", label, x=x, y=line, text_anchor=anchor, fill=color, font_weight=600)
        times = f"{rows[case]['microseconds']:,.0f} / {rows[case]['peer']:,.0f}"
        add(svg, "text", times, x=WIDTH - 8, y=line, text_anchor="end")
    return svg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", help="in this order; by default all")
    parser.add_argument("--peer", type=Path, help="what peers.py wrote on this card; any card but an H100 needs it")
    parser.add_argument("--title", help="by default it names the peer and the card")
    args = parser.parse_args()
    measured = {case: row for path in args.results for case, row in read_results(path).items()}
    if missing := set(args.cases or ()) - measured.keys():
        parser.error(f"not measured: {', '.join(sorted(missing))}")
    rows = {case: measured[case] for case in args.cases or measured}
    add_peer(args, rows)
    for row in rows.values():  # a peer that was timed in the same run comes first
        row["peer"] = best_time(row) or row.get("peer")
    if unfit := [case for case, row in rows.items() if not (row["peer"] and is_within_bound(case, row))]:
        parser.error(f"no peer on that card, or past the bound of error: {', '.join(unfit)}")
    if len(cards := {row["card"] for row in rows.values()}) != 1:
        parser.error(f"a chart shows one card, but the results have {len(cards)}")
    svg = draw(rows, args.title or f"Speed-up over PyTorch's fastest way, in fp16 on an {cards.pop()}")
    ElementTree.indent(svg)
    args.output.write_text(ElementTree.tostring(svg, "unicode") + "\n", "utf-8")


if __name__ == "__main__":
    main()
