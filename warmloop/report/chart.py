"""The geometry of the chart: a stacked bar for each call in time order, with pauses and pings marked.

Bars are evenly spaced. On a true time axis, one night's pause would squeeze a run into two lines.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from warmloop.cache.diagnosis import duration
from warmloop.report.ledger import Row

WIDTH, HEIGHT = 1_000, 300
LEFT, TOP, BOTTOM = 52, 40, 258
MAX_BARS = 240
MAX_BAR_WIDTH = 56
PAUSE_SECONDS = 60
LABEL_WIDTH = 84


@dataclass(frozen=True, slots=True)
class Bar:
    x: float
    width: float
    parts: list[tuple[str, float, float]]
    """The kind of tokens, the top and the height."""
    title: str
    ping: bool
    miss: bool


@dataclass(frozen=True, slots=True)
class Chart:
    bars: list[Bar]
    per_bar: int
    levels: list[tuple[float, str]]
    times: list[tuple[float, str, str]]
    pauses: list[tuple[float, str]]
    """Only the longest in each stretch of the axis has a label."""


def draw(rows: Sequence[Row]) -> Chart:
    per_bar = math.ceil(len(rows) / MAX_BARS) or 1
    starts = range(0, len(rows), per_bar)
    slot = min((WIDTH - LEFT) / max(len(starts), 1), 2 * MAX_BAR_WIDTH)
    tallest = max((row.result.usage.input_tokens for row in rows if row.result), default=0)
    step = _round_step(tallest / 4)
    steps = max(math.ceil(tallest / step), 1)
    scale = (BOTTOM - TOP) / (steps * step)
    times = [
        (round(LEFT + (n + 0.5) * slot, 1), f"#{starts[n]}", duration(_elapsed(rows, starts[n])))
        for n in range(0, len(starts), math.ceil(LABEL_WIDTH * 0.7 / slot))
    ]
    return Chart(
        bars=[_bar(rows, first, per_bar, LEFT + n * slot, slot, scale) for n, first in enumerate(starts)],
        per_bar=per_bar,
        levels=[(round(BOTTOM - n * step * scale, 1), _short(n * step)) for n in range(steps + 1)],
        times=[time for time in times if time[0] < WIDTH - 24],
        pauses=_pauses(rows, per_bar, slot),
    )


def _elapsed(rows: Sequence[Row], index: int) -> float:
    return max(rows[index].started_at - rows[0].started_at, 0) * rows[0].plan.limits.clock_speed


def _bar(rows: Sequence[Row], first: int, count: int, x: float, slot: float, scale: float) -> Bar:
    """Of several calls it shows the one that missed most, as an average would hide a miss."""
    group = list(enumerate(rows[first : first + count], first))
    index, row = max(
        group, key=lambda pair: (pair[1].miss.tokens if pair[1].miss else 0, bool(pair[1].result))
    )
    usage = row.result.usage if row.result else None
    counts = {
        "read": usage.cache_read_input_tokens if usage else 0,
        "written": usage.cache_creation_input_tokens if usage else 0,
        "uncached": usage.uncached_input_tokens if usage else 0,
    }
    parts, top = [], float(BOTTOM)
    for kind, tokens in counts.items():
        if tokens > 0:
            top -= tokens * scale
            parts.append((kind, round(top, 1), round(tokens * scale, 1)))
    said = ", ".join(f"{tokens:,} {kind}" for kind, tokens in counts.items()) if usage else "no answer"
    width = min(slot * 0.8, MAX_BAR_WIDTH) if slot > 6 else slot + 0.1
    return Bar(
        x=round(x + (slot - width) / 2, 1),
        width=round(width, 1),
        parts=parts,
        title=f"#{index}: {said}{f' ({row.miss.cause.label})' if row.miss else ''}",
        ping=any(one.call.purpose == "ping" for _, one in group),
        miss=row.miss is not None,
    )


def _pauses(rows: Sequence[Row], per_bar: int, slot: float) -> list[tuple[float, str]]:
    longest: dict[int, float] = {}
    for index, row in enumerate(rows):
        if row.gap and row.gap >= PAUSE_SECONDS:
            longest[index // per_bar] = max(row.gap, longest.get(index // per_bar, 0))
    marks: list[tuple[float, str]] = []
    for bar, gap in sorted(longest.items(), key=lambda pair: -pair[1]):
        x = round(LEFT + bar * slot, 1)
        crowded = any(label and abs(x - other) < LABEL_WIDTH * 0.6 for other, label in marks)
        marks.append((x, "" if crowded else duration(gap)))
    return marks


def _round_step(least: float) -> int:
    power = 10 ** int(math.log10(max(least, 1)))
    return int(next(n * power for n in (1, 2, 5, 10) if n * power >= least))


def _short(tokens: int) -> str:
    return f"{tokens / 1e6:g}M" if tokens >= 1e6 else f"{tokens / 1e3:g}k" if tokens >= 1e3 else str(tokens)
