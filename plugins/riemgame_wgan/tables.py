"""Tables in Markdown, aligned so that they also read well in a terminal."""

from collections.abc import Sequence

from riemgame_wgan.runs.logs import Rows


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """The table of these cells."""
    cells = [[cell.replace("|", r"\|") for cell in line] for line in (header, *lines)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def number(value: float | None, digits: int = 3) -> str:
    """A cell: so many significant digits, or all those before the point."""
    if value is None:
        return ""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:.{digits}g}"


def latest(rows: Rows, column: str, digits: int = 3) -> str:
    """The cell for a column of the last row."""
    return number(rows[-1].get(column), digits) if rows else ""


def tail(rows: Rows, column: str, share: float) -> list[float]:
    """A column's values over the last `share` of the steps."""
    return [row[column] for row in rows if column in row and row["step"] >= (1 - share) * rows[-1]["step"]]
