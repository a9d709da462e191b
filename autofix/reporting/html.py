"""The report as one page that needs no other file."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from html import escape

from autofix.reporting.model import Report
from autofix.reporting.text import headline, sections

_STYLE = """
:root { color-scheme: light dark; --line: #8885; --good: #1a7f37; --bad: #cf222e; --dot: #2f81f7; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.4rem; overflow-wrap: anywhere; } h2 { font-size: 1.05rem; margin: 1.6rem 0 .4rem; }
pre { font: 13px/1.45 ui-monospace, monospace; margin: .3rem 0; white-space: pre-wrap; overflow-wrap: anywhere; }
.verdict { border-left: 4px solid var(--bad); padding: .3rem .8rem; } .holds { border-color: var(--good); }
.diff { border: 1px solid var(--line); border-radius: 6px; padding: .5rem 0; }
.diff span { display: block; padding: 0 .8rem; }
.added { background: #2ea04326; } .removed { background: #f8514926; } .place { opacity: .65; }
svg { width: 100%; max-width: 31rem; font-size: 12px; } svg text { fill: currentColor; }
svg line { stroke: var(--line); } circle { fill: var(--dot); opacity: .55; }
"""
_DIFF_CLASSES = {"+++": "place", "---": "place", "@@": "place", "+": "added", "-": "removed"}
WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 480, 260, 64, 14, 216


def page(report: Report, title: str) -> str:
    body = [f"<h1>autofix: {escape(title)}</h1>"]
    body.append(f'<p class="verdict{" holds" * bool(report)}">{escape(headline(report))}</p>')
    if report.verified_on:
        body.append(f"<p>Checked on {report.examples} inputs: {escape(report.verified_on)}</p>")
    for heading, items in sections(report).items():
        if items or heading == "Assumptions" and report:
            body += [f"<h2>{escape(heading)}</h2>", *(f"<pre>{escape(item)}</pre>" for item in items or ["none"])]
    if plots := "".join(_plots(report)):
        body += ["<h2>Error against length</h2><p>One dot for each input, relative to the output's size.</p>", plots]
    if report.diff:
        body += ["<h2>Diff</h2>", f'<pre class="diff">{"".join(map(_diff_line, report.diff.splitlines()))}</pre>']
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    head += f"<title>autofix: {escape(title)}</title><style>{_STYLE}</style>"
    return "\n".join(["<!doctype html>", f'<html lang="en"><head>{head}</head><body>', *body, "</body></html>\n"])


def _diff_line(line: str) -> str:
    kind = next((name for start, name in _DIFF_CLASSES.items() if line.startswith(start)), "")
    return f'<span class="{kind}">{escape(line) or " "}</span>'


def _plots(report: Report) -> Iterable[str]:
    for name in report.size_ranges if report.errors_by_size else ():
        yield _plot(name, [(each.sizes[name], each.error) for each in report.errors_by_size])


def _plot(name: str, points: Sequence[tuple[int, float]]) -> str:
    """Both axes are logarithmic; exact results get a row of their own."""
    powers = [math.log10(error) for _, error in points if error > 0]
    low, high = math.floor(min(powers, default=-8)), math.floor(max(powers, default=-7)) + 1
    low, longest = max(low, high - 6), max(2, *(size for size, _ in points))

    def x(size: float) -> str:
        return f"{LEFT + 10 + (WIDTH - LEFT - 30) * math.log(max(size, 1), longest):.1f}"

    def y(power: float) -> float:
        return round(TOP + (BOTTOM - TOP) * (high - power) / (high - low + 1), 1)

    parts = []
    for power in range(low - 1, high + 1):
        label = "exact" if power < low else f"1e{power}"
        parts.append(f'<line x1="{LEFT}" x2="{WIDTH - 10}" y1="{y(power)}" y2="{y(power)}"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{y(power) + 4}" text-anchor="end">{label}</text>')
    for size in sorted({round(longest ** (step / 4)) for step in range(5)}):
        parts.append(f'<text x="{x(size)}" y="{BOTTOM + 20}" text-anchor="middle">{size}</text>')
    parts.append(f'<text x="{(LEFT + WIDTH) // 2}" y="{HEIGHT - 6}" text-anchor="middle">{escape(name)}</text>')
    for size, error in points:
        parts.append(f'<circle cx="{x(size)}" cy="{y(max(math.log10(error), low) if error else low - 1)}" r="3"/>')
    label = escape(f"error against {name}")
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
