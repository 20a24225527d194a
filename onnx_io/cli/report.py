"""Text for a terminal, made partly of names from a file that nobody has vetted."""

from collections.abc import Iterable, Sequence

from onnx_io.errors import printable


class Report:
    def __init__(self, *lines: str) -> None:
        self.lines, self.has_problems = list(lines), False

    def section(self, title: str, rows: Iterable[Sequence[object]]) -> None:
        """A table with aligned columns, or nothing if there are no rows."""
        table = [[printable(str(cell)) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*table)]
        body = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        self.lines += ["", title, *body] if body else []

    def problems(self, found: Sequence[str]) -> None:
        self.section("Problems", [[problem] for problem in found])
        self.has_problems |= bool(found)

    def __str__(self) -> str:
        return "\n".join(map(printable, self.lines))
