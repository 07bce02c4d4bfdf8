"""A sweep is a folder of runs, with a list of what should be in it."""

import dataclasses
from pathlib import Path
from typing import Any

from t5x_like.errors import UserError
from t5x_like.records import read_record, write_record
from t5x_like.runtime.run_folder import RunFolder

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Entry:
    """One seed of one cell."""

    cell: str  # A name that is safe in a path.
    values: dict[str, Any]  # Config field (dotted) to this cell's value, for each axis of the grid.
    seed: int


@dataclasses.dataclass(frozen=True)
class SweepFolder:
    path: Path
    name: str
    description: str
    match: str  # What the cells' budgets are matched on: tokens, flops or parameters.
    entries: tuple[Entry, ...]

    @classmethod
    def open(cls, path: Path) -> "SweepFolder":
        if not (path / "sweep.json").is_file():
            raise UserError(f"{path} has no sweep.json. Give a folder that `t5x-like sweep` wrote.")
        record = read_record(path / "sweep.json", FORMAT_VERSION)
        entries = tuple(Entry(**entry) for entry in record["entries"])
        return cls(path, record["name"], record["description"], record["match"], entries)

    def save(self) -> None:
        record = dataclasses.asdict(self)
        del record["path"]  # The folder may be moved.
        write_record(self.path / "sweep.json", record, FORMAT_VERSION)

    def run(self, entry: Entry) -> RunFolder:
        return RunFolder(self.path / entry.cell / f"seed-{entry.seed}")

    def error_file(self, entry: Entry) -> Path:
        """Exists while the entry's last attempt is one that failed. The first line is the cause."""
        return self.path / entry.cell / f"seed-{entry.seed}.error.txt"
