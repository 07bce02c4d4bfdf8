"""Makes a token store from users' files or from a seqio Task or Mixture."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from t5x_like.data.documents import MAX_DOCUMENT, Inputs, find_files, read_documents
from t5x_like.data.store import Store
from t5x_like.data.store_writer import FieldWriter, StoreWriter, finished_store, writing
from t5x_like.data.survey import HeldOut, Survey, digest
from t5x_like.data.tokenizers import Tokenizer, load_tokenizer
from t5x_like.data.vocabulary_training import check_options, train_tokenizer
from t5x_like.errors import UserError
from t5x_like.progress import log, progress

if TYPE_CHECKING:
    import seqio

DEFAULT_VOCAB_SIZE = 32_000
_SPLITS = ("validation", "train")  # Validation comes first, so that its documents can be looked for in the rest.
_BATCH_SIZE, _BATCH_ITEMS = 8_000_000, 20_000

Item = TypeVar("Item")


def prepare(
    inputs: Inputs,
    out: str | Path,
    *,
    validation: Inputs | None = None,
    vocab_size: int | None = None,
    vocab_type: str = "unigram",
    tokenizer: str | Path | Tokenizer | None = None,
    text_field: str | None = None,
    text_unit: str = "file",
) -> Store:
    """Tokenises files, folders and globs into a store. The same call again continues it, or returns it if whole.

    Without `tokenizer`, a vocabulary is trained. Without `validation`, some text is held out. `text_unit` says what
    one document is in a plain text file: the "file", a "paragraph" or a "line".
    """
    out = Path(out).expanduser()
    size = DEFAULT_VOCAB_SIZE if vocab_size is None else vocab_size
    if tokenizer is not None and (vocab_size is not None or vocab_type != "unigram"):
        raise UserError("--vocab-size and --vocab-type train a new vocabulary. Leave them out, or --tokenizer.")
    check_options(size, vocab_type)
    files = {"validation": find_files(validation) if validation else []}
    files["train"] = find_files(inputs, leave_out=files["validation"])
    if isinstance(tokenizer, str | Path):
        tokenizer = load_tokenizer(tokenizer)
    recipe = _recipe(files, tokenizer.fingerprint if tokenizer else [size, vocab_type], text_field, text_unit)
    if store := finished_store(out, recipe):
        log.info(f"{out} is already prepared from these files.")
        return store

    def documents(split: str, notes: Counter[str] | None = None) -> Iterator[str]:
        return read_documents(files[split], text_field, text_unit, notes)

    # A first pass finds every fault in the input before anything is written.
    notes: Counter[str] = Counter()
    if validation and not sum(1 for _ in documents("validation", notes)):
        raise UserError(f"The validation set is empty: {_names(files['validation'])} has no text. Leave it out.")
    survey = Survey(sample=tokenizer is None)
    with progress("Reading documents") as advance:
        for batch in _batches(documents("train", notes), len):
            for text in batch:
                survey.add(text)
            advance(len(batch))
    if not survey.documents:
        raise UserError(f"The corpus is empty: {_names(files['train'])} has no text. Check the files and --text-field.")
    _tell(notes)
    held_out = {} if validation else survey.held_out()

    with writing(out, recipe) as writer:
        tokenizer = tokenizer or writer.saved_tokenizer() or train_tokenizer(survey.sample(held_out), size, vocab_type)
        if vocab_size and tokenizer.vocabulary.size < size:
            log.warning(f"The text has pieces for only {tokenizer.vocabulary.size:,} of the {size:,} ids.")
        writer.set_tokenizer(tokenizer)
        _write_text(writer, tokenizer, _divide(documents, held_out), notes["documents"])
        return writer.finish()


def _recipe(files: Mapping[str, Sequence[Path]], *options: object) -> str:
    recipe = hashlib.sha256(json.dumps([options, [len(paths) for paths in files.values()]]).encode())
    paths = [path for split in _SPLITS for path in files[split]]
    with progress("Checking files", len(paths)) as advance:
        for path in paths:
            with path.open("rb") as file:
                recipe.update(path.name.encode(errors="replace") + hashlib.file_digest(file, "sha256").digest())
            advance()
    return recipe.hexdigest()


def _names(files: Sequence[Path]) -> str:
    return str(files[0]) + (f", like the other {len(files) - 1:,}," if files[1:] else "")


def _tell(notes: Counter[str]) -> None:
    if notes["whole files"]:
        log.info("Each plain text file is one document. For one a line or paragraph, give --text-unit.")
    if notes["blank"]:
        log.warning(f"Documents left out because they are blank: {notes['blank']:,}.")
    if notes["empty files"]:
        log.warning(f"Files with no text: {notes['empty files']:,}.")
    if notes["fieldless files"]:
        log.warning(f"Files read as plain text, where --text-field has no effect: {notes['fieldless files']:,}.")
    if notes["cuts"]:
        log.info(f"Documents of over {MAX_DOCUMENT:,} characters are stored in parts, which adds {notes['cuts']:,}.")


def _batches(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    total = 0
    for item in items:
        batch.append(item)
        total += size(item)
        if total >= _BATCH_SIZE or len(batch) >= _BATCH_ITEMS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _divide(documents: Callable[[str], Iterator[str]], held_out: Mapping[int, int]) -> Iterator[tuple[str, str]]:
    """Every document with its split."""
    for split in _SPLITS:
        for text in documents(split):
            cut = held_out.get(digest(text.encode()), len(text)) if held_out else len(text)
            yield from ((side, part) for side, part in [(split, text[:cut]), ("validation", text[cut:])] if part)


def _write_text(writer: StoreWriter, tokenizer: Tokenizer, documents: Iterable[tuple[str, str]], total: int) -> None:
    fields = {split: writer.field(split, "targets") for split in _SPLITS}
    stored = {split: field.documents for split, field in fields.items()}  # By a run that was interrupted.
    tally = _Tally()

    def encode(texts: Mapping[str, list[str]]) -> None:
        for split in filter(texts.get, _SPLITS):
            fields[split].append(tokenizer.encode_arrays(texts[split]))

    # One batch is encoded, on every core, while the next is read.
    with progress("Tokenising documents", total) as advance, ThreadPoolExecutor(1) as pool:
        previous: Future[None] = pool.submit(encode, {})
        for batch in _batches(documents, lambda entry: len(entry[1])):
            texts: dict[str, list[str]] = {split: [] for split in _SPLITS}
            for split, text in batch:
                data = text.encode()
                tally.add(split, digest(data), len(data))
                if tally.documents[split] > stored[split]:
                    texts[split].append(text)
            previous.result()
            previous = pool.submit(encode, texts)
            advance(len(batch))
        previous.result()
    writer.end_source("text", tally.bytes, shared=tally.shared)


class _Tally:
    """Counts documents and bytes by split, and the validation documents that turn up again in training."""

    def __init__(self) -> None:
        self.documents: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.shared = 0
        self._validation: Counter[int] = Counter()

    def add(self, split: str, key: int, size: int) -> None:
        self.documents[split] += 1
        self.bytes[split] += size
        if split == "validation":
            self._validation[key] += 1
        else:
            self.shared += self._validation.pop(key, 0)


def prepare_task(name: str, module: str | Path | None, out: str | Path) -> Store:
    """Runs the seqio Task or Mixture that `module` registers into a store, with each Task as a weighted source."""
    out = Path(out).expanduser()
    finished_store(out, recipe="")  # What a Task reads cannot be known, so its store is never taken as up to date.
    from t5x_like.data import tasks

    provider = tasks.find_task(name, module)
    tokenizer, weights = tasks.task_tokenizer(provider), tasks.task_weights(provider)
    with writing(out, recipe="") as writer:
        writer.set_tokenizer(tokenizer)
        for task, weight in weights.items():
            _write_task(writer, tokenizer, task, weight)
        return writer.finish()


def _write_task(writer: StoreWriter, tokenizer: Tokenizer, task: "seqio.Task", weight: float) -> None:
    from t5x_like.data.tasks import task_examples

    def size(example: Mapping[str, np.ndarray]) -> int:
        return sum(map(len, example.values()))

    def key(example: Mapping[str, np.ndarray]) -> int:
        return digest(b"\xff\xff\xff\xff".join(ids.tobytes() for ids in example.values()))

    held_out: set[int] = set()
    if "validation" not in task.splits:
        candidates = HeldOut()
        with progress(f"Reading {task.name}") as advance:
            for example in task_examples(task, "train"):
                candidates.add(key(example), size(example))
                advance()
        held_out = candidates.choose()[0] or candidates.smallest()

    fields: dict[tuple[str, str], FieldWriter] = {}
    tally = _Tally()
    with progress(f"Storing {task.name}") as advance:
        for split in _SPLITS if "validation" in task.splits else ["train"]:
            for batch in _batches(task_examples(task, split), size):
                rows: dict[tuple[str, str], list[np.ndarray]] = {}
                for example in batch:
                    side = "validation" if key(example) in held_out else split
                    tally.add(side, key(example), sum(len(tokenizer.decode(ids).encode()) for ids in example.values()))
                    for name, ids in example.items():
                        rows.setdefault((side, name), []).append(ids)
                    advance()
                for (side, name), documents in rows.items():
                    if (side, name) not in fields:
                        fields[side, name] = writer.field(side, name, task.output_features[name].add_eos)
                    fields[side, name].append(documents)
    if not tally.documents["train"]:
        raise UserError(f"The Task '{task.name}' is empty: its train split has no examples. Check its source.")
    writer.end_source(task.name, tally.bytes, weight, tally.shared)
