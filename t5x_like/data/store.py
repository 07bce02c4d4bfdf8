"""A token store: documents as ragged, memory-mapped arrays of ids. store_writer.py makes one."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from t5x_like.data.tokenizers import Tokenizer, load_tokenizer
from t5x_like.errors import UserError
from t5x_like.records import read_record

MANIFEST = "store.json"  # Written last, so a store that has it is whole.
UNFINISHED = "unfinished.json"
VERSION = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """Document i is tokens[offsets[i] : offsets[i + 1]]. No end token is stored: `add_eos` asks for one."""

    tokens: np.ndarray
    offsets: np.ndarray
    add_eos: bool = True

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A corpus or a seqio Task. A source with nothing held out has no "validation" split."""

    name: str
    weight: float
    splits: dict[str, dict[str, Field]]  # Split, then field: "targets", and "inputs" for a supervised Task.
    bytes: dict[str, int] = dataclasses.field(default_factory=dict)  # Of UTF-8 text, by split.
    shared_documents: int = 0  # Validation documents that are also in the training split.


@dataclasses.dataclass(frozen=True)
class Counts:
    documents: int
    tokens: int
    bytes: int


@dataclasses.dataclass(frozen=True, eq=False)
class Store:
    """`documents`, `tokens` and `bytes` count the training split."""

    path: Path
    fingerprint: str  # Of the tokens and their borders alone.
    sources: tuple[Source, ...]

    @classmethod
    def open(cls, path: str | Path) -> "Store":
        path = Path(path).expanduser()
        if not (path / MANIFEST).is_file():
            if (path / UNFINISHED).is_file():
                raise UserError(f"The store {path} is unfinished. Run the same `t5x-like prepare` again to finish it.")
            raise UserError(
                f"{path} is not a whole store: it has no {MANIFEST}. Make one with `t5x-like prepare FILES --out DIR`."
            )
        manifest = read_record(path / MANIFEST, VERSION)
        try:
            sources = tuple(_source(path, entry, manifest["dtype"]) for entry in manifest["sources"])
            return cls(path, manifest["fingerprint"], sources)
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"The store {path} is damaged: {error}. Copy it again, or remove it and prepare it."
            ) from error

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.path.absolute() / "tokenizer")

    def counts(self, split: str) -> Counts:
        sources = [source for source in self.sources if split in source.splits]
        return Counts(
            documents=sum(len(source.splits[split]["targets"]) for source in sources),
            tokens=sum(len(field.tokens) for source in sources for field in source.splits[split].values()),
            bytes=sum(source.bytes[split] for source in sources),
        )

    @property
    def documents(self) -> int:
        return self.counts("train").documents

    @property
    def tokens(self) -> int:
        return self.counts("train").tokens

    @property
    def bytes(self) -> int:
        return self.counts("train").bytes


def _source(path: Path, entry: dict[str, Any], dtype: str) -> Source:
    def field(stem: str, documents: int, tokens: int, add_eos: bool) -> Field:
        ids = _map(path / f"{stem}.tokens", dtype, tokens, entry["name"])
        return Field(ids, _map(path / f"{stem}.offsets", "<i8", documents + 1, entry["name"]), add_eos)

    splits = {
        split: {name: field(**stated) for name, stated in fields.items()} for split, fields in entry["splits"].items()
    }
    return Source(entry["name"], entry["weight"], splits, entry["bytes"], entry["shared_documents"])


def _map(file: Path, dtype: str, length: int, source: str) -> np.ndarray:
    found, expected = file.stat().st_size if file.exists() else None, length * np.dtype(dtype).itemsize
    if found != expected:
        state = "is missing" if found is None else f"has {found:,} bytes, not {expected:,}"
        raise ValueError(f"{file.name} of the source '{source}' {state}")
    return np.memmap(file, dtype, "r") if length else np.zeros(0, dtype)  # An empty file cannot be mapped.
