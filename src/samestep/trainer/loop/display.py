"""Progress on stderr: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

_SECONDS_BETWEEN_LINES = 15


class Display:
    def __init__(self, total_steps: int | None, *, enabled: bool) -> None:
        self._total, self._enabled = total_steps, enabled
        self._last_line = time.monotonic()
        self._rows = 0
        self._recent: deque[tuple[float, int, int]] = deque(maxlen=200)  # Time, step, rows.
        self._bar = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not (enabled and sys.stderr.isatty()),
        )
        self._task = self._bar.add_task("starting", total=total_steps)

    def __enter__(self) -> "Display":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: Any) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, text: str) -> None:
        if self._enabled:
            print(text, file=sys.stderr, flush=True)
            self._last_line = time.monotonic()

    def advance(self, step: int, rows: int, figures: Mapping[str, Any]) -> None:
        now, self._rows = time.monotonic(), self._rows + rows
        self._recent.append((now, step, self._rows))
        text = "  ".join(filter(None, [format_figures(figures), self.pace()]))
        if not self._bar.disable:
            self._bar.update(self._task, completed=step, description=text)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self.say(f"step {step}{f'/{self._total}' if self._total else ''}  {text}")

    def pace(self) -> str:
        if len(self._recent) < 2:
            return ""
        seconds, steps, rows = (
            b - a for a, b in zip(self._recent[0], self._recent[-1], strict=True)
        )
        text = f"{rows / seconds:,.0f} examples/s"
        if self._total and self._total > self._recent[-1][1]:
            left = round((self._total - self._recent[-1][1]) * seconds / steps)
            text += f"  {left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
        return text


def format_figures(figures: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in figures.items()
        if isinstance(value, int | float)
    )
