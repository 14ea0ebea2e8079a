#!/usr/bin/env python3
"""Draws docs/pictures/speed.svg from the first table of docs/performance.md."""

from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, TOP, ROW, UNIT = 330, 56, 22, 260


def rows() -> list[list[str]]:
    section = (DOCS / "performance.md").read_text().split("## Usual sizes")[1].split("\n## ")[0]
    lines = (line for line in section.splitlines() if line.startswith("| `"))
    return [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def main() -> None:
    table = rows()
    width, bottom = LEFT + 2 * UNIT + 20, TOP + ROW * len(table)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 12}"'
        ' font-family="sans-serif" font-size="12" fill="#222">',
        f'<rect width="{width}" height="{bottom + 12}" fill="#fff"/>',
        text(12, 22, "Speed over the best peer, on an H100", 'font-size="15" font-weight="bold"'),
        text(LEFT + UNIT, TOP - 10, "a tie", 'text-anchor="middle"'),
    ]
    for index, (op, dtype, shape, peer, *_, ratio) in enumerate(table):
        y, length = TOP + ROW * index, UNIT * float(ratio)
        parts += [
            text(LEFT - 8, y + 13, f"{op}, {dtype}, {shape}", 'text-anchor="end"'),
            f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="{ROW - 5}" fill="#6aa9de"/>',
            text(LEFT + max(length, UNIT) + 6, y + 13, f"{ratio}, {peer}"),
        ]
    parts += [f'<path d="M{LEFT + UNIT} {TOP - 5}V{bottom}" stroke="#222"/>', "</svg>\n"]
    (DOCS / "pictures/speed.svg").write_text("\n".join(parts))


if __name__ == "__main__":
    main()
