"""`report.html`: one file, with no script and nothing fetched from elsewhere."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from samestep.storage import files


@dataclass(frozen=True)
class Picture:
    data: bytes
    media_type: str  # Such as "image/png".
    description: str
    caption: Sequence[str] = ()

    @property
    def uri(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Section:
    title: str
    note: str = ""
    figures: Sequence[Picture] = ()  # Side by side, as wide as they are.
    gallery: Sequence[Picture] = ()  # Thumbnails with captions.
    table: Table | None = None


def write(
    path: Path,
    *,
    title: str,
    subtitle: str,
    headline: Mapping[str, Any],
    sections: Sequence[Section],
) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("samestep.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["shown"] = _shown
    template = environment.get_template("page.html")
    text = template.render(title=title, subtitle=subtitle, headline=headline, sections=sections)
    files.write_text(path, text.encode(errors="replace").decode())


def _shown(value: Any) -> str:
    if value is None or value != value:
        return "–"
    if isinstance(value, float):
        return f"{value:.3f}" if value == 0 or abs(value) >= 1e-3 else f"{value:.1e}"
    return f"{value:,}" if type(value) is int else str(value)
