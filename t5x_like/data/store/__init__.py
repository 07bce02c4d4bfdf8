"""A token store: documents as ragged arrays of ids, read as they are needed. writer.py makes one."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from t5x_like.data.tokenizers import Tokenizer, load_tokenizer
from t5x_like.errors import UserError
from t5x_like.storage.block_array import BlockArray, open_array
from t5x_like.storage.paths import absolute, as_path, downloaded, file_size, on_disk
from t5x_like.storage.records import read_record

MANIFEST = "store.json"  # Written last, so a store that has it is whole.
UNFINISHED = "unfinished.json"
SHARDS = "shards"  # In an unfinished store, a folder with a store for each job: see shards.py.
VERSION = 1
FIELDS = ("inputs", "targets")  # Plain text has only the second.
MAX_MAPPED = 2**35  # Bytes of one field's tokens. More would not stay in the page cache.
_OFFSETS_AT_ONCE = 2**20
_WITNESSED = 128  # Bytes at the start of a manifest, which hold its fingerprint.


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """Document i is tokens[offsets[i] : offsets[i + 1]]. No EOS token is stored: `add_eos` asks for one."""

    tokens: np.ndarray | BlockArray
    offsets: np.ndarray | BlockArray
    add_eos: bool = True

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    def parts(self, size: int) -> Iterator["Field"]:
        """All the documents in order, as fields in memory of about `size` tokens, or of one longer document."""
        for start in range(0, len(self), _OFFSETS_AT_ONCE):
            offsets, first = self.offsets[start : start + _OFFSETS_AT_ONCE + 1], 0
            while first < len(offsets) - 1:
                last = min(int(np.searchsorted(offsets, offsets[first] + size)), len(offsets) - 1)
                own = offsets[first : last + 1]
                yield Field(self.tokens[own[0] : own[-1]], own - own[0], self.add_eos)
                first = last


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
    """Says how large one split is."""

    documents: int
    tokens: int
    bytes: int


@dataclasses.dataclass(frozen=True, eq=False)
class Store:
    """`documents`, `tokens` and `bytes` count the training split."""

    path: Path
    fingerprint: str  # Of the tokens and their borders alone.
    sources: tuple[Source, ...]
    revisions: dict[str, str] = dataclasses.field(default_factory=dict)  # The commit of each OWNER/NAME@REVISION read.

    @classmethod
    def open(cls, path: str | Path) -> "Store":
        path = as_path(path)
        if not (path / MANIFEST).is_file():
            if (path / UNFINISHED).is_file():
                raise UserError(f"The store {path} is unfinished. {_remedy(path)}")
            if str(path).startswith("hub:"):
                raise UserError(
                    f"{path} is a data set, and training reads a store. Make one from it with `prepare`, where "
                    "`max_tokens=` takes a part of a large set, and give that."
                )
            raise UserError(
                f"{path} is not a whole store: it has no {MANIFEST}. Make one with `prepare`, from files or from a "
                "data set on the hub."
            )
        manifest, header = read_record(path / MANIFEST, VERSION), (path / MANIFEST).read_bytes()[:_WITNESSED]
        try:
            sources = tuple(_source(path, entry, manifest["dtype"], header) for entry in manifest["sources"])
            return cls(path, manifest["fingerprint"], sources, manifest.get("revisions", {}))
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"The store {path} is damaged: {error}. Copy it again, or remove it and prepare it."
            ) from error

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return open_tokenizer(absolute(self.path) / "tokenizer")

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


def open_tokenizer(name: Tokenizer | str | Path) -> Tokenizer:
    """Opens a tokenizer: anything that `load_tokenizer` takes, or a store or run on object storage."""
    if isinstance(name, Tokenizer):
        return name
    if on_disk(name):
        return load_tokenizer(name)
    for folder in (as_path(name), as_path(name) / "tokenizer"):
        if (folder / "vocabulary.json").is_file():
            with downloaded(folder) as local:
                return load_tokenizer(local)
    raise UserError(f"Found no tokenizer at {name}. On object storage, give a store or a run.")


def missing_shards(path: Path, count: int) -> list[int]:
    """Lists the shards of a store that are not yet prepared."""
    whole = {file.parent.name for file in (path / SHARDS).glob(f"*/{MANIFEST}")}
    return [index for index in range(count) if str(index) not in whole]


def as_ranges(numbers: Sequence[int]) -> str:
    """Writes numbers as in 0-3,7, which is how Slurm takes a job array."""
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _remedy(path: Path) -> str:
    if not (count := read_record(path / UNFINISHED, VERSION).get("shards")):
        return "Run the same `t5x-like prepare` again to finish it."
    if missing := missing_shards(path, count):
        return f"It lacks the shards {as_ranges(missing)}. Run `prepare` with the shard I/{count} for each."
    return f"Its shards are not joined yet. If no job is doing that, run `prepare` with the shard 0/{count}."


def _source(path: Path, entry: dict[str, Any], dtype: str, header: bytes) -> Source:
    def field(stem: str, documents: int, tokens: int, add_eos: bool) -> Field:
        large = tokens * np.dtype(dtype).itemsize > MAX_MAPPED
        array = functools.partial(_array, source=entry["name"], header=header, large=large)
        ids = array(path / f"{stem}.tokens", dtype, tokens)
        return Field(ids, array(path / f"{stem}.offsets", "<i8", documents + 1), add_eos)

    splits = {
        split: {name: field(**stated) for name, stated in fields.items()} for split, fields in entry["splits"].items()
    }
    return Source(entry["name"], entry["weight"], splits, entry["bytes"], entry["shared_documents"])


def _array(file: Path, dtype: str, length: int, source: str, header: bytes, large: bool) -> np.ndarray | BlockArray:
    found, expected = file_size(file), length * np.dtype(dtype).itemsize
    if found != expected:
        state = "is missing" if found is None else f"has {found:,} bytes, not {expected:,}"
        raise ValueError(f"{file.name} of the source '{source}' {state}")
    return open_array(file, dtype, length, file.parent / MANIFEST, header, large)
