"""The README's chart: a group of bars for each case, as SVG."""

from collections.abc import Sequence
from html import escape

from bench.case import Row

_SERIES = {"stock torch": "#c9ccd1", "best peer": "#7d8590", "torchmask": "#d9480f"}
_WIDTH, _LABELS, _TOP, _BAR, _GROUP = 800, 310, 62, 10, 42


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(text)}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{_BAR}" fill="{colour}"/>'


def draw(title: str, rows: Sequence[Row]) -> str:
    height = _TOP + _GROUP * len(rows) + 20
    longest = max(row["peers_us"]["stock"] / row["floor_us"] for row in rows)
    unit = (_WIDTH - _LABELS - 70) / longest
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        f'width="{_WIDTH}" font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(12, 22, title, 'font-weight="bold"'),
    ]
    for k, (name, colour) in enumerate(_SERIES.items()):
        parts += [
            _bar(_LABELS + 120 * k, 36, _BAR, colour),
            _text(_LABELS + 120 * k + 15, 45, name),
        ]
    for n, row in enumerate(rows):
        top, peers = _TOP + _GROUP * n, row["peers_us"]
        parts.append(_text(_LABELS - 10, top + 20, row["name"], 'text-anchor="end"'))
        times = (peers["stock"], min(peers.values()), row["ours_us"])
        for k, (time, colour) in enumerate(zip(times, _SERIES.values(), strict=True)):
            y, width = top + (_BAR + 1) * k, time / row["floor_us"] * unit
            parts.append(_bar(_LABELS, y, width, colour))
            parts.append(_text(_LABELS + width + 4, y + 9, f"{time:.0f} µs", 'font-size="10"'))
    floor = _LABELS + unit
    parts += [
        f'<path d="M{floor:.1f} {_TOP - 4}V{height - 24}" stroke="#1f2328" stroke-dasharray="3"/>',
        _text(floor, height - 10, "memory floor", 'text-anchor="middle" font-size="11"'),
        "</svg>\n",
    ]
    return "\n".join(parts)
