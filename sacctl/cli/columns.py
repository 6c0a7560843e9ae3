"""Aligned columns that never split a name. A rich table takes seconds for thousands of rows."""

from collections.abc import Sequence

from rich.text import Text

from sacctl.cli.terminal import text

Cell = str | Text
_GAP = 2


def columns(
    headings: Sequence[str], rows: Sequence[Sequence[Cell]], width: int, droppable: Sequence[str]
) -> list[Text]:
    """Lay out the headings and rows as lines. `droppable` columns go, in order, until they fit."""
    cells = [[text((heading, "dim")) for heading in headings]]
    cells += [[text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = {
        index: max(row[index].cell_len for row in cells)
        for index in range(len(headings))
        if any(row[index] for row in cells[1:])
    }
    for index in (headings.index(heading) for heading in droppable):
        if sum(widths.values()) + _GAP * (len(widths) - 1) > width:
            widths.pop(index, None)
    lines = []
    for row in cells:
        line = Text(no_wrap=True, overflow="ignore")
        for index, cell_width in widths.items():
            line.append_text(row[index]).append(" " * (cell_width - row[index].cell_len + _GAP))
        line.rstrip()
        lines.append(line)
    return lines
