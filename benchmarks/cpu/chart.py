"""Draws docs/speed.svg from the comparison in docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
LEFT, UNIT, ROW = 130, 120, 26  # pixels: the labels, a ratio of 1, and a bar with its gap


def chart(page: str) -> str:
    rows = re.findall(r"^\| (\S+) \| (\w+), \S+ \|[^|]+\|[^|]+\| ([\d.]+) \(", page, re.MULTILINE)
    bottom, shapes = ROW * len(rows) + 36, []
    for index, (precision, workload, ratio) in enumerate(rows):
        top, length = 34 + ROW * index, round(float(ratio) * UNIT)
        shapes += [
            f'<text x="{LEFT - 10}" y="{top + 14}" text-anchor="end">{precision} {workload}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="19" rx="3" fill="#8583f2"/>',
            f'<text x="{LEFT + length + 6}" y="{top + 14}">{ratio}×</text>',
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{bottom + 26}" font-family="sans-serif" '
            'font-size="13" fill="#1c1c26">',
            '<rect width="100%" height="100%" rx="8" fill="#fbfbfd"/>',
            f'<text x="{LEFT}" y="21" font-weight="bold">Times as fast as llama.cpp, on two AVX2 cores</text>',
            *shapes,
            f'<path d="M{LEFT + UNIT} 30V{bottom}" stroke="#1c1c26" stroke-dasharray="3"/>',
            f'<text x="{LEFT + UNIT}" y="{bottom + 15}" text-anchor="middle">llama.cpp</text>',
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart((DOCS / "performance.md").read_text()))
