"""Charts by date as inline SVG, which is small and quick enough for hundreds of places.

The shapes stretch to the width of the page, and the labels are placed by percent, so they keep
their size on a phone. A chart holds numbers and dates only, never a user's text.
"""

from __future__ import annotations

import math

import numpy as np

from probgraph.experiments.report import words

SCALE = 1000  # the width and the height of the shapes' own coordinates


class Chart:
    """Values from 0 to at least `top`, over the span of `dates`. style.css has each `style`."""

    def __init__(self, dates: np.ndarray, top: float, *, small: bool = False) -> None:
        self.dates, self.small = dates, small
        self.step = _round_step(top / (2 if small else 4))
        self.top = max(1.06 * top, self.step)
        self._shapes: list[str] = []
        self._labels: list[str] = []

    def band(self, dates: np.ndarray, low: np.ndarray, high: np.ndarray, style: str) -> None:
        if len(dates) == 1:
            self.bars(dates, low, high, style)
        else:
            outline = [*self._points(dates, low), *self._points(dates, high)[::-1]]
            self._path(f"M{' '.join(filter(None, outline))}z", f"band {style}")

    def bars(self, dates: np.ndarray, low: np.ndarray, high: np.ndarray, style: str) -> None:
        ends = zip(self._points(dates, low), self._points(dates, high))
        self._path("".join(f"M{a} {b}" for a, b in ends if a and b), f"bars {style}")

    def line(self, dates: np.ndarray, values: np.ndarray, style: str) -> None:
        """A line, which a missing value breaks. A lone value is a dot."""
        runs = " ".join(x or "|" for x in self._points(dates, values)).split("|")
        self._path("".join(f"M{run.strip()}h0" for run in runs if run.strip()), f"line {style}")

    def dots(self, dates: np.ndarray, values: np.ndarray, style: str) -> None:
        self._path("".join(f"M{x}h0" for x in self._points(dates, values) if x), f"dots {style}")

    def shade_from(self, date: np.ndarray, label: str) -> None:
        """Set off the part that lies ahead."""
        left = float(self._across(date))
        self._path(f"M{left * SCALE:.0f},0H{SCALE}V{SCALE}H{left * SCALE:.0f}z", "ahead")
        if not self.small:
            self._labels.append(f'<text x="100%" y="-5" text-anchor="end">{label}</text>')

    def svg(self) -> str:
        """The contents of an svg element."""
        labels, rules = [*self._labels], ""
        for value in np.arange(0, self.top * 1.001, self.step):
            down = 1 - value / self.top
            rules += f"M0,{down * SCALE:.0f}H{SCALE}"
            labels.append(f'<text class="y" x="-6" y="{down:.1%}">{self._short(value)}</text>')
        for date in self._ticks():
            across = float(self._across(date))
            side = "start" if across < 0.06 else "end" if across > 0.94 else "middle"
            where = f'x="{across:.1%}" y="100%" dy="16" text-anchor="{side}"'
            labels.append(f"<text {where}>{words.day(date, year=self._spans_a_year)}</text>")
        return (
            f'<svg viewBox="0 0 {SCALE} {SCALE}" preserveAspectRatio="none">'
            f'<path class="rules" d="{rules}"/>{"".join(self._shapes)}</svg>{"".join(labels)}'
        )

    @property
    def _spans_a_year(self) -> bool:
        return int(np.ptp(self.dates.astype(int))) > 300

    def _short(self, value: float) -> str:
        """A label of the vertical axis. All have the same unit."""
        for size, suffix in (1e9, "bn"), (1e6, "m"), (1e3, "k"):
            if value and self.top >= max(2 * size, 1e4):
                return f"{value / size:,.4g}{suffix}"
        return f"{value:,.4g}"

    def _ticks(self) -> np.ndarray:
        """Evenly spaced dates up to the last, few enough for a phone."""
        if self.small:
            return self.dates[[-1] if self._spans_a_year else [0, -1]]
        gaps = 2.4 if self._spans_a_year else 3.5
        stride = max(math.ceil((len(self.dates) - 1) / gaps), 1)
        return self.dates[:: -(stride if stride < 7 else 7 * math.ceil(stride / 7))]

    def _across(self, dates: np.ndarray) -> np.ndarray:
        first, last = self.dates[[0, -1]].astype(int)
        return np.asarray((dates.astype(int) - first) / max(last - first, 1))

    def _points(self, dates: np.ndarray, values: np.ndarray) -> list[str]:
        """Each point as "x,y", or "" if it is missing. What is over the top is drawn at it."""
        xs, ys = SCALE * self._across(dates), SCALE * (1 - np.clip(values / self.top, 0, 1))
        return ["" if math.isnan(y) else f"{x:.0f},{y:.0f}" for x, y in zip(xs, ys)]

    def _path(self, outline: str, style: str) -> None:
        if outline.strip("Mz"):
            self._shapes.append(f'<path class="{style}" d="{outline}"/>')


def _round_step(least: float) -> float:
    """The nearest of 1, 2 and 5 times a power of ten."""
    steps = 10.0 ** math.floor(math.log10(least)) * np.array([1, 2, 5, 10])
    return float(steps[np.abs(np.log(steps / least)).argmin()])
