"""Which evaluation examples share a long run of words with a corpus, and so may have been read in training."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from t5x_like import words
from t5x_like.data.sources import weighted_paths
from t5x_like.data.store import Field, Store
from t5x_like.data.tokenizers import Tokenizer
from t5x_like.errors import UserError
from t5x_like.evaluation import sources
from t5x_like.evaluation.limits import Limit, limit_of
from t5x_like.evaluation.results import Settings
from t5x_like.evaluation.tasks import TaskSources, load_suite, split_names
from t5x_like.progress import progress

_AT_ONCE = 2**16  # Tokens, so that the arrays stay in the processor's cache.
_READ_AT_ONCE = 2**23  # Tokens, so that object storage gets few requests.
_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2**64.
_BORDER = 0xFF  # A word between documents. UTF-8 never has this byte.
_SPACE = rf"[\s\x1c-\x1f{words.SEPARATOR}]"
_IGNORED = rf"[^ {words.ALPHANUMERIC}{words.MARK}\p{{Surrogate}}]"  # A surrogate stands for a byte of a character.
_NOT_PLAIN = rf"[{words.UNSPACED}{words.MARK}\p{{Surrogate}}\P{{NFC_Quick_Check=Yes}}]"
_THREE_BYTES = np.array([2**16, 2**8, 1])
_FILTER_BITS = 26


def overlap(
    store: Store | str | Path,
    tasks: str | Sequence[str],
    data: sources.Data = None,
    *,
    n: int = 13,
    limit: Limit = None,
    prompts: str | Path | None = None,
) -> dict[str, Any]:
    """Looks for each run of `n` words of each example, with its right answer, in the training split of `store`.

    Letter case and punctuation are ignored. A Chinese or Japanese character counts as a word, and so do two letters of
    Thai, Lao, Khmer or Burmese. `store` is as in `data.path`; the others are as in `evaluate`. For each set the result
    has `examples`, `overlapping`, the row numbers of those in `rows`, and how many are `too_short`.
    """
    if n < 1:
        raise UserError(f"n is {n}. A run must have at least 1 word.")
    stores = [store] if isinstance(store, Store) else [Store.open(path) for path, _ in weighted_paths(str(store))]
    texts = _texts(tasks, TaskSources(data, prompts), limit)
    flat = [text for found in texts.values() for text in found.values()]
    overlapping, checked = np.zeros((2, len(flat)), bool)
    for one in stores:
        owner, seen = _search(one, flat, n)
        checked[owner], overlapping[owner[seen]] = True, True

    sets, start = {}, 0
    for name, found in texts.items():
        own = slice(start, start := start + len(found))
        rows = sorted(np.array(list(found))[overlapping[own]].tolist())
        short = int((~checked[own]).sum())
        sets[name] = {"examples": len(found), "overlapping": len(rows), "too_short": short, "rows": rows}
    return {"n": n, "unit": "words", "sets": sets}


def _texts(tasks: str | Sequence[str], library: TaskSources, limit: Limit) -> dict[str, dict[int, str]]:
    """By set and row, under the prompt that adds the fewest words of its own."""
    if not (names := split_names(tasks)):
        raise UserError("There are no tasks to look for. Name a suite or a set, such as eai.")
    texts: dict[str, dict[int, str]] = {}
    for suite in names:
        for name, task in load_suite(suite, library, Settings(limit_of(limit, suite)))[0].items():
            own = texts.setdefault(name, {})
            for example in itertools.chain(*task.prompts.values()):
                own[example.id] = min(own.get(example.id, example.solved), example.solved, key=len)
    return texts


def _search(store: Store, texts: Sequence[str], n: int) -> tuple[np.ndarray, np.ndarray]:
    """For each run of words in `texts`: the number of its text, and whether the corpus has it."""
    # The texts go through the tokenizer too, so that whatever it drops or rewrites is the same on both sides.
    spelled, ids = _Spelled.of(store.tokenizer), store.tokenizer.encode_arrays(list(map(words.composed, texts)))
    packed = Field(np.concatenate(ids), np.cumsum([0, *map(len, ids)]))
    hashes, owner = map(np.concatenate, zip(*(found[:2] for found in _runs(packed, spelled, n)), strict=True))
    wanted, place = np.unique(hashes, return_inverse=True)
    seen, possible = np.zeros(len(wanted), bool), np.zeros(2**_FILTER_BITS, bool)
    possible[wanted >> 64 - _FILTER_BITS] = True  # One look here spares nearly every binary search.

    fields = [field for source in store.sources for field in source.splits["train"].values()]
    with progress("Searching the corpus", store.tokens) as advance:
        for found, _, tokens in (part for field in fields for part in _runs(field, spelled, n)):
            found = found[possible[found >> 64 - _FILTER_BITS]]
            nearest = np.searchsorted(wanted, found).clip(max=len(wanted) - 1)
            seen[nearest[wanted[nearest] == found]] = True
            advance(tokens)
    return owner, seen[place]


class _Spelled(NamedTuple):
    """Holds each id's bytes, folded and without punctuation as far as one token shows, and lastly a border's."""

    pieces: np.ndarray
    is_plain: np.ndarray  # Whether it has only spaces and whole letters of scripts with spaces, as most tokens do.

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "_Spelled":
        texts = [
            " " if tokenizer.is_special(token) else tokenizer.piece_bytes(token).decode(errors="surrogateescape")
            for token in range(tokenizer.vocabulary.size)
        ]
        texts = [_bare(text) for text in texts]
        is_plain = [not words.compiled(_NOT_PLAIN).search(text) for text in texts]
        pieces = [text.encode(errors="surrogateescape") for text in texts]
        return cls(np.array([*pieces, b" %c " % _BORDER], object), np.array([*is_plain, True]))


def _bare(text: str) -> str:
    """A text without case or punctuation, and with plain spaces."""
    return words.compiled(_IGNORED).sub("", words.compiled(_SPACE).sub(" ", words.folded(text)))


def _runs(field: Field, spelled: _Spelled, n: int) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Some documents at a time: the hash of each run of `n` words, the document of each, and the tokens read."""
    first = 0
    for part in (part for read in field.parts(_READ_AT_ONCE) for part in read.parts(_AT_ONCE)):
        bordered = np.insert(np.asarray(part.tokens, np.int64), np.asarray(part.offsets), -1)
        hashes, documents = _hash_runs(np.frombuffer(_spaced(bordered, spelled), np.uint8), n)
        yield hashes, first + documents, len(part.tokens)
        first += len(part)


def _spaced(tokens: np.ndarray, spelled: _Spelled) -> bytes:
    """The tokens' words, with spaces between them in any script."""
    pieces, unusual = spelled.pieces[tokens].tolist(), ~spelled.is_plain[tokens]
    unusual[:-1] |= unusual[1:] & (tokens[:-1] >= 0)  # An accent may belong to the token before it.
    for start, stop in np.flatnonzero(np.diff(unusual, prepend=False)).reshape(-1, 2).tolist():
        pieces[start:stop] = [_respelled(b"".join(pieces[start:stop])), *[b""] * (stop - start - 1)]
    return b"".join(pieces)


def _respelled(piece: bytes) -> bytes:
    text = _bare(piece.decode(errors="ignore"))
    return " ".join(words.compiled(f"({words.UNSPACED}{words.MARK}*)").split(text)).encode()


def _hash_runs(text: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
    """A polynomial hash of bytes, whose running sum gives every run's in one subtraction."""
    letter = text != ord(" ")
    text = text[letter | np.roll(letter, 1)]  # One space after each word.
    ends = np.flatnonzero(text == ord(" ")) + 1
    starts = np.append(0, ends)[:-1]
    borders = np.append(0, np.cumsum(text[starts] == _BORDER))
    powers, inverses = _powers(len(text).bit_length())
    sums = np.append(np.uint64(0), np.cumsum(np.add.reduceat(text * powers[: len(text)], starts)))
    stops = _stops(text, starts, n)
    count = np.searchsorted(stops, len(sums))
    hashes = (sums[stops[:count]] - sums[:count]) * inverses[starts[:count]]
    within = borders[:count] == borders[stops[:count]]
    return hashes[within], borders[:count][within] - 1


def _stops(text: np.ndarray, starts: np.ndarray, n: int) -> np.ndarray:
    """Where the run from each word stops. A letter of Thai and its neighbors is so little that it counts as half."""
    wide = np.flatnonzero(text[starts] >> 4 == 0xE)  # Each of those takes three bytes.
    openings = text[starts[wide, None] + np.arange(3)] @ _THREE_BYTES
    if not len(halves := wide[np.isin(openings, _alphabetic())]):
        return np.arange(n, n + len(starts))
    reached = np.append(0, np.cumsum(2 - np.bincount(halves, minlength=len(starts))))
    return np.searchsorted(reached, reached[:-1] + 2 * n)


@functools.cache
def _alphabetic() -> np.ndarray:
    letters = words.members(rf"[{words.UNSPACED}&&{words.UNSPACED_ALPHABET}&&[\u0800-\uffff]]")
    return np.frombuffer(letters.encode(), np.uint8).reshape(-1, 3) @ _THREE_BYTES


@functools.lru_cache(maxsize=4)
def _powers(bits: int) -> tuple[np.ndarray, np.ndarray]:
    up, down = (np.cumprod(np.full(2**bits, base, np.uint64)) for base in (_BASE, pow(_BASE, -1, 2**64)))
    return up, down
