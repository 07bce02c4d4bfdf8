"""What a report says, apart from how it looks. Every string is plain text: the renderers escape it."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import matplotlib.figure


@dataclasses.dataclass(frozen=True)
class Heading:
    text: str


@dataclasses.dataclass(frozen=True)
class Paragraph:
    text: str
    tone: Literal["plain", "lead", "warning"] = "plain"


@dataclasses.dataclass(frozen=True)
class Facts:
    items: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Value:
    """An entry of a table."""

    text: str
    detail: str = ""  # In smaller type.
    best: bool = False
    shade: float | None = None  # From 0 (the worst) to 1 (the best).


@dataclasses.dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Value | str]]
    title: str = ""
    note: str = ""
    text_columns: int = 1  # The columns after these hold numbers.

    @property
    def values(self) -> list[list[Value]]:
        return [[Value(entry) if isinstance(entry, str) else entry for entry in row] for row in self.rows]


@dataclasses.dataclass(frozen=True)
class Figure:
    name: str  # Of its files; unique in the report.
    drawing: matplotlib.figure.Figure
    caption: str

    def file(self, suffix: str) -> str:
        return f"figures/{self.name}.{suffix}"


class Token(NamedTuple):
    piece: str
    special: bool
    label: str | None  # What the model must predict here.


@dataclasses.dataclass(frozen=True)
class Tokens:
    """A row of a batch."""

    title: str
    examples: Sequence[Sequence[Token]]  # Those packed into the row.


@dataclasses.dataclass(frozen=True)
class Group:
    """Blocks that belong together: side by side where there is room, or on a card that folds away."""

    blocks: Sequence["Block"]
    layout: Literal["columns", "card", "folded"] = "columns"
    title: str = ""


Block: TypeAlias = Heading | Paragraph | Facts | Table | Figure | Tokens | Group


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclasses.dataclass(frozen=True)
class Document:
    title: str
    sections: Sequence[Section]

    def figures(self) -> list[Figure]:
        return [figure for section in self.sections for figure in _figures(section.blocks)]


def _figures(blocks: Sequence[Block]) -> list[Figure]:
    found = []
    for block in blocks:
        if isinstance(block, Figure):
            found.append(block)
        elif isinstance(block, Group):
            found += _figures(block.blocks)
    return found
