"""The README's chart, as SVG: each program's time and memory, as shares of stock's."""

from html import escape

from bench import headlines, tables
from bench.case import Row

_COLOURS = ["#c9ccd1", "#6e7781", "#f59f6b", "#d9480f"]
_WIDTH, _TOP, _BAR, _GAP = 860, 64, 11, 12
_TIME, _MEMORY, _STOCK = 280, 580, 210  # Where each panel starts, and the length of stock's bar.


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(text)}</text>'


def _bar(x: float, y: float, width: float, colour: str, label: str) -> str:
    rectangle = f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR - 1}" fill="{colour}"/>'
    return rectangle + _text(x + width + 4, y + _BAR - 2, label, 'font-size="11"')


def draw(programs: dict[str, tuple[Row, list[str]]]) -> str:
    parts, x = [], 12
    for series, colour in zip(headlines.SERIES, _COLOURS, strict=True):
        parts.append(_bar(x, 14, _BAR, colour, series))
        x += 45 + 6 * len(series)
    for x, panel in [(_TIME, "Time of a step"), (_MEMORY, "Peak memory")]:
        parts.append(_text(x, _TOP - 10, panel, 'font-weight="bold"'))

    y = _TOP
    for title, (row, names) in programs.items():
        parts.append(_text(_TIME - 10, y + _BAR * len(names) / 2 + 4, title, 'text-anchor="end"'))
        for name, colour in zip(names, _COLOURS, strict=False):
            labels = tables.step(row, name).split(", ")
            for x, key, label in zip((_TIME, _MEMORY), ("ms", "peak_bytes"), labels, strict=True):
                parts.append(_bar(x, y, _STOCK * row[key][name] / row[key]["stock"], colour, label))
            y += _BAR
        y += _GAP
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y}" width="{_WIDTH}" '
        'font-family="sans-serif" font-size="12" fill="#1f2328">'
    )
    return "\n".join(
        [opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"]
    )
