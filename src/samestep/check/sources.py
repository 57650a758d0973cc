"""Reads scripts and notebooks as people save them. A notebook's cell is the file `PATH#NUMBER`."""

import ast
import functools
import io
import re
import tokenize
from pathlib import Path

from samestep.check.evidence import Place
from samestep.errors import InputError
from samestep.formats.notebooks import code_cells, read_text

_CELL = re.compile(r"(.*\.ipynb)#(\d+)", re.DOTALL | re.IGNORECASE)
_PYTHON_CELL_MAGICS = {"time", "timeit", "capture", "prun"}
_IGNORE = re.compile(r"#\s*samestep:\s*ignore(?:\[([^\]]*)\]|\s*$)")


def split(file: str) -> tuple[str, int | None]:
    """The path, and the cell's number if `file` names one."""
    match = _CELL.fullmatch(file)
    return (match[1], int(match[2])) if match else (file, None)


def units(path: Path) -> dict[str, str]:
    """The Python to run, in order, by file name: the script itself or a notebook's code cells."""
    if path.suffix.lower() != ".ipynb":
        return {str(path): read_text(path)}
    return {f"{path}#{number}": _plain_python(cell) for number, cell in code_cells(path).items()}


def _plain_python(cell: str) -> str:
    """The cell without IPython's syntax, with every line where it was."""
    lines = cell.split("\n")
    first = next((i for i, line in enumerate(lines) if line.strip()), 0)
    if magic := re.match(r"\s*%%(\w+)", lines[first]):
        if magic[1] not in _PYTHON_CELL_MAGICS:
            return ""
        lines[first] = ""
    # Only a line that Python rejects is a magic: `% n` may also continue an expression.
    while True:
        try:
            ast.parse("\n".join(lines))
        except SyntaxError as error:
            if _drop_magic(lines, min(error.lineno or 1, len(lines)) - 1):
                continue
        return "\n".join(lines)


def _drop_magic(lines: list[str], rejected: int) -> bool:
    # An unclosed quote or bracket in a shell line is reported on a later line, or an earlier one.
    for at in (*range(rejected, -1, -1), *range(rejected + 1, len(lines))):
        line = lines[at]
        if timed := re.match(r"(\s*)%time\s+(.*)", line):
            lines[at] = timed[1] + timed[2]
            return True
        shell = re.match(r"(\s*)(?:([\w, ]+=)\s*)?(?:!(?!=)|%[A-Za-z]|\?)", line)
        bare = re.match(r"(\s*)()(?:[\w.]+\?+$|(?:pip|conda|ls|cd)\s+[\w./-])", line)
        if match := shell or (bare if at == rejected else None):
            lines[at] = match[1] + (f"{match[2]} []" if match[2] else "pass")
            while line.endswith("\\") and at + 1 < len(lines):
                at += 1
                line, lines[at] = lines[at], ""
            return True
    return False


class Source:
    """One file or cell, for quoting it and reading its `# samestep: ignore` comments."""

    def __init__(self, file: str) -> None:
        path, cell = split(file)
        try:
            text = read_text(Path(path)) if cell is None else code_cells(Path(path)).get(cell, "")
        except InputError:
            text = ""
        self._lines = text.split("\n")
        self._python = text if cell is None else _plain_python(text)

    def text(self, line: int) -> str:
        return self._lines[line - 1] if 0 < line <= len(self._lines) else ""

    def line_of(self, place: Place) -> int:
        """The line of the place's keyword argument, where a call spreads over several."""
        for node in self._nodes:
            if isinstance(node, ast.Call) and place.line in (node.lineno, node.func.end_lineno):
                for keyword in node.keywords:
                    if keyword.arg == place.argument:
                        return keyword.lineno
        return place.line

    def ignores(self, line: int, code: str) -> bool:
        """Whether a comment on any line of the statement at `line` silences `code`."""
        span = range(line, line + 1)
        for node in self._nodes:
            simple = isinstance(node, ast.stmt) and not hasattr(node, "body")
            if simple and isinstance(node, ast.stmt) and node.end_lineno:
                lines = range(node.lineno, node.end_lineno + 1)
                span = lines if line in lines else span
        matches = (_IGNORE.search(self._comments.get(number, "")) for number in span)
        return any(m and (m[1] is None or code in re.split(r"[,\s]+", m[1])) for m in matches)

    @functools.cached_property
    def _nodes(self) -> list[ast.AST]:
        try:
            return list(ast.walk(ast.parse(self._python)))
        except SyntaxError:
            return []

    @functools.cached_property
    def _comments(self) -> dict[int, str]:
        tokens = tokenize.generate_tokens(io.StringIO(self._python).readline)
        try:
            return {t.start[0]: t.string for t in tokens if t.type == tokenize.COMMENT}
        except (tokenize.TokenError, SyntaxError):
            return {}
