"""Multitask finetuning data: sets under all of their prompts, mixed as in T0 (Sanh et al. 2022)."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from t5x_like.data.files import columns
from t5x_like.data.files.record import Record
from t5x_like.data.store import FIELDS, MANIFEST, UNFINISHED, VERSION, Store, open_tokenizer
from t5x_like.data.store.writer import StoreWriter, check_destination, finished_store, writing
from t5x_like.data.tokenizers import Tokenizer
from t5x_like.data.tokenizers.continuations import encode_following
from t5x_like.data.tokenizers.unknown import count_unknown, warn_of_counts
from t5x_like.errors import UserError, unknown
from t5x_like.evaluation import parts, sources
from t5x_like.evaluation.limits import Limit, check_limit, limit_of
from t5x_like.evaluation.results import Settings
from t5x_like.evaluation.tasks import check_printed, sample, split_names
from t5x_like.evaluation.templates import Template, load_templates
from t5x_like.finetuning import p3, p3_sets
from t5x_like.finetuning.held_out import HELD_OUT, Names, scored_by, scored_sets
from t5x_like.progress import log, progress
from t5x_like.storage import hub
from t5x_like.storage.paths import as_path
from t5x_like.storage.records import read_record

if TYPE_CHECKING:
    import seqio

T0_SETS = p3_sets.MIXTURES["t0"]
CAP = 500_000
VALIDATION_ROWS = 256  # Of each set. They only serve to watch the loss.
_AT_ONCE = 4096
_BARE = Template("as it is", "{{ inputs }} ||| {{ targets }}")

Ids = dict[str, list[list[int]]]
Pairs = list[tuple[str, str]]


def mixing_rate(rows: int, prompts: int) -> int:
    """Returns a set's weight in the mixture.

    T0 draws each prompt at its set's size. Only the prompts of a set above the cap share the cap among them.
    """
    return prompts * (rows if rows <= CAP else CAP // prompts)


@dataclasses.dataclass(frozen=True)
class _RenderedSet:
    """A set whose rows are written out under its templates here."""

    name: str
    data: sources.Data
    templates: Sequence[Template]
    kept: dict[str, list[int]]  # The numbers of each split's rows.
    digest: str

    @property
    def rate(self) -> int:
        return mixing_rate(len(self.kept["train"]), len(self.templates))

    @property
    def recipe(self) -> tuple[object, ...]:
        return self.name, self.digest, self.rate

    @property
    def examples(self) -> dict[str, int]:
        """The most that each split can have."""
        return {split: len(rows) * len(self.templates) for split, rows in self.kept.items()}

    def pairs(self, split: str) -> Iterator[tuple[str, str]]:
        rows, unused = _read_rows(self.name, split, self.data, self.templates[0].first_field), 0
        with progress(f"Rendering {self.name}, {split}", len(self.kept[split])) as advance:
            for number in self.kept[split]:
                row = _as_it_is(rows[number]) if _BARE in self.templates else columns.with_cells_opened(rows[number])
                rendered = (template.render(row, number) for template in self.templates)
                yield from (pairs := [(found.inputs, found.target) for found in rendered if found])
                unused += not pairs
                advance()
        if unused:
            log.warning(f"Rows of {self.name}, {split}, for which no prompt gives inputs and a target: {unused:,}.")

    def batches(self, split: str, first: int = 0) -> Iterator[Pairs]:
        pairs = itertools.islice(self.pairs(split), first, None)
        while batch := list(itertools.islice(pairs, _AT_ONCE)):
            yield batch


@dataclasses.dataclass(frozen=True)
class _P3Set:
    """A set as P3 has written it out. Each prompt gets as many examples as its rate, so all are drawn equally."""

    name: str
    repository: p3.P3
    limit: int | None

    @property
    def rate(self) -> int:
        return self.examples["train"]

    @property
    def recipe(self) -> tuple[object, ...]:
        return self.name, p3_sets.REPOSITORY, self.limit, CAP, VALIDATION_ROWS

    @property
    def examples(self) -> dict[str, int]:
        return {split: sum(piece.examples for piece in pieces) for split, pieces in self._pieces.items() if pieces}

    @functools.cached_property
    def _pieces(self) -> dict[str, list[p3.Piece]]:
        train, validation = (self.repository.prompts(self.name, split) for split in ("train", "validation"))
        if not train:
            raise UserError(f"The train split of {self.name} in P3 has no rows. Leave the set out.")
        if not validation:
            log.info(f"{self.name} has no validation split, so it has no part in the held-out loss.")
        rows = max(map(p3.rows_of, train))  # Some prompts apply to only some of a set's rows.
        each = mixing_rate(min(rows, self.limit or rows), len(train)) // len(train)
        most = min(self.limit or VALIDATION_ROWS, VALIDATION_ROWS)
        return {
            "train": p3.pieces_of((prompt, each) for prompt in train),
            "validation": p3.pieces_of((prompt, min(most, p3.rows_of(prompt))) for prompt in validation),
        }

    def batches(self, split: str, first: int = 0) -> Iterator[Pairs]:
        """`first` is a number of examples at which a batch ended."""
        pieces = self._pieces[split]
        ends = itertools.accumulate(piece.examples for piece in pieces)
        with progress(f"Reading {self.name}, {split}", self.examples[split], first) as advance:
            for batch in self.repository.read(piece for piece, end in zip(pieces, ends, strict=True) if end > first):
                yield batch
                advance(len(batch))


_Set = _RenderedSet | _P3Set


def _read_rows(name: str, split: str, data: sources.Data, expect: str | None) -> list[Record]:
    whole, part = parts.split_part(name)
    if not part:
        return sources.read_rows(name, split, data, expect)
    if split == "validation":  # These sets have none, and a part that is learned is never scored.
        return list(parts.read_parts(whole, "test", data).get(part, {}).values())
    return list(parts.read_parts(whole, split, data, [part])[part].values())


def _as_it_is(row: Record) -> Record:
    """Of several right answers, the first is learned. A field that is null is left for the template to name."""
    if row.get("inputs") is None or row.get("targets") is None:
        return row
    first, *_ = columns.answers(row, "targets") or [""]
    return row.with_fields({"inputs": columns.text(row, "inputs"), "targets": first})


def prepare_multitask(
    data: sources.Data,
    tokenizer: Tokenizer | str | Path,
    out: str | Path,
    *,
    sets: Names | None = None,
    held_out: Names = HELD_OUT,
    allow_held_out: bool = False,
    limit: Limit = None,
    prompts: str | Path | None = None,
) -> Store:
    """Stores the mixture for `train`. The same call again continues the store, or returns it if it is whole.

    Without `sets`, it has those of T0's that `data` has and that are not held out. The hub has them all, in P3.
    `held_out` names the suites and sets that the model will be scored on. `limit` keeps a fixed sample of each
    set's rows, and as a mapping gives each name or pattern its own.
    """
    check_destination(out := as_path(out))
    tokenizer = open_tokenizer(tokenizer)
    chosen = _choose(data, sets, held_out, allow_held_out, limit, prompts, _earlier_recipe(out))
    recipe, facts = _digest(["multitask", tokenizer.fingerprint, [one.recipe for one in chosen]]), {}
    if from_p3 := [one for one in chosen if isinstance(one, _P3Set)]:
        commit, revision = from_p3[0].repository.snapshot.commit, from_p3[0].repository.revision
        recipe, facts = f"{recipe}@{commit}", {"revisions": {f"{p3_sets.REPOSITORY}@{revision}": commit}}
    if store := finished_store(out, recipe):
        log.info(f"{out} is already prepared from these sets.")
        return store
    _check_p3(chosen)
    with writing(out, recipe) as writer, progress("Storing prompted sets", len(chosen)) as advance:
        writer.set_tokenizer(tokenizer)
        for one in chosen:
            sizes = {split: _write(writer, tokenizer, one, split) for split in one.examples}
            writer.end_source(one.name, sizes, one.rate)
            advance()
        return writer.finish(**facts)


def multitask_mixture(
    name: str,
    data: sources.Data,
    tokenizer: Tokenizer | str | Path,
    *,
    sets: Names | None = None,
    held_out: Names = HELD_OUT,
    allow_held_out: bool = False,
    limit: Limit = None,
    prompts: str | Path | None = None,
) -> "seqio.Mixture":
    """Registers what `prepare_multitask` stores as the seqio Mixture `name`, with a Task NAME.SET for each set."""
    from t5x_like.data.seqio.tasks import seqio, tf, to_seqio

    loaded = open_tokenizer(tokenizer)
    features = {field: seqio.Feature(to_seqio(loaded), add_eos=field == "targets") for field in FIELDS}

    def register(one: _Set) -> tuple[str, int]:
        def examples(split: str) -> Iterator[dict[str, list[int]]]:
            for ids in (_encode(loaded, batch) for batch in one.batches(split)):
                yield from (dict(zip(ids, pair, strict=True)) for pair in zip(*ids.values(), strict=True))

        def dataset(split: str, shuffle_files: bool, seed: int | None = None) -> tf.data.Dataset:
            signature = dict.fromkeys(FIELDS, tf.TensorSpec([None], tf.int32))
            return tf.data.Dataset.from_generator(lambda: examples(split), output_signature=signature)

        task = seqio.TaskRegistry.add(
            f"{name}.{one.name.replace('/', '.').replace('-', '_')}",
            source=seqio.FunctionDataSource(dataset, splits=list(one.examples)),
            preprocessors=[seqio.preprocessors.append_eos_after_trim],
            output_features=features,
            shuffle_buffer_size=min(one.examples["train"], CAP),  # Some are sorted by label.
        )
        return task.name, one.rate

    chosen = _choose(data, sets, held_out, allow_held_out, limit, prompts)
    _check_p3(chosen)
    return seqio.MixtureRegistry.add(name, [register(one) for one in chosen])


def _earlier_recipe(out: Path) -> str | None:
    """That of the store that `out` has, whole or not. One that reads P3 ends with @ and the commit."""
    file = next((out / name for name in (MANIFEST, UNFINISHED) if (out / name).is_file()), None)
    return read_record(file, VERSION).get("recipe", "") if file else None


def _choose(
    data: sources.Data,
    sets: Names | None,
    held_out: Names,
    allow: bool,
    limit: Limit,
    prompts: str | Path | None,
    earlier: str | None = None,
) -> list[_Set]:
    scored = scored_sets(held_out, data)  # Which checks the names, even if they are then allowed.
    if allow:
        scored = {}
    asked, revision = _without_revision(split_names(T0_SETS if sets is None else sets))
    if not asked:
        raise UserError("The list of sets to finetune on is empty. Name some, or leave it out for those of T0.")
    names = _clear_of(scored, asked, data) if sets is not None else _leaving_out(scored, asked, "T0's mixture")

    check_limit(limit, "The", [name.removeprefix(p3_sets.PREFIX) for name in names])

    commit = (earlier or "").partition("@")[2]
    if data in (None, "hub") and prompts is None and any(name in p3_sets.SETS for name in names):
        if earlier is None or commit:
            names = split_names([p3_sets.PREFIX + name if name in p3_sets.SETS else name for name in names])
        else:
            log.warning("This store was begun without P3, and stays so. To read P3, choose a new folder.")
    if sets is None and not any(name.startswith(p3_sets.PREFIX) for name in names):
        return _those_present(names, data, limit, prompts)
    if twice := [name for name in names if p3_sets.PREFIX + name in names]:
        raise UserError(f"The sets have both {twice[0]} and {p3_sets.PREFIX}{twice[0]}. Keep one.")

    @functools.cache
    def repository() -> p3.P3:
        as_before = commit and commit.startswith(revision)
        snapshot = hub.Snapshot(p3_sets.REPOSITORY, commit) if as_before else hub.pin(p3_sets.REPOSITORY, revision)
        return p3.P3(snapshot, revision or "main")

    return [
        _P3Set(bare, repository(), limit_of(limit, bare))
        if (bare := name.removeprefix(p3_sets.PREFIX)) != name
        else _load(name, data, limit_of(limit, name), prompts)
        for name in names
    ]


def _without_revision(names: Sequence[str]) -> tuple[list[str], str]:
    """Takes the revision of P3, if any, from names such as p3:t0@main."""
    parted = [name.partition("@") if name.startswith(p3_sets.PREFIX) else (name, "", "") for name in names]
    revisions = sorted({revision for _, _, revision in parted if revision})
    if revisions[1:]:
        raise UserError(f"A mixture reads P3 at one revision, and the sets name {' and '.join(revisions)}. Keep one.")
    return [name for name, _, _ in parted], "".join(revisions)


def _clear_of(scored: dict[str, str], asked: Sequence[str], data: sources.Data) -> list[str]:
    """Spells out mixtures, without their held-out sets. Such a set that is asked for by name is refused."""
    names = []
    for name in asked:
        of_p3 = name.removeprefix(p3_sets.PREFIX)
        if of_p3 != name and of_p3 in p3_sets.MIXTURES:
            names += [p3_sets.PREFIX + member for member in _leaving_out(scored, p3_sets.MIXTURES[of_p3], name)]
        elif of_p3 != name and of_p3 not in p3_sets.SETS:
            raise unknown("set or mixture of P3", of_p3, [*p3_sets.MIXTURES, *p3_sets.SETS])
        elif name.lower().startswith(f"hub:{p3_sets.REPOSITORY.lower()}/") and name.endswith(p3_sets.RANKED):
            raise UserError(f"{name} has a row for each choice, the wrong ones too. Leave out {p3_sets.RANKED}.")
        else:
            names += _mixed(name, data)
    for name in names:
        if suite := scored_by(scored, name):
            raise UserError(
                f"{name} is held out for scoring, by '{suite}', and after training on it that score is not "
                "zero-shot. Leave it out, or ask for it with `allow_held_out=True`."
            )
    if not names:
        raise UserError(f"Every set of {asked[0]} is held out for scoring. Hold out fewer, with `held_out=`.")
    return split_names(names)


def _leaving_out(scored: dict[str, str], members: Sequence[str], mixture: str) -> list[str]:
    if left_out := [name for name in members if scored_by(scored, name)]:
        log.info(f"Left out of {mixture}, because they are held out for scoring: {', '.join(left_out)}.")
    return [name for name in members if name not in left_out]


def _those_present(names: Sequence[str], data: sources.Data, limit: Limit, prompts: str | Path | None) -> list[_Set]:
    found, lacking, known = list[_Set](), [], sources.known_sets(data)
    for name in (name for name in names if name in known):
        try:
            found.append(_load(name, data, limit_of(limit, name), prompts))
        except sources.MissingSet as error:
            lacking.append(str(error))
    if not found:
        cause = min(lacking, key=lambda cause: "no templates" not in cause, default="")
        raise UserError(
            f"No set of T0's mixture can be loaded from {data or 'the hub'}. Name yours in `sets=`. {cause}"
        )
    if absent := [name for name in names if name not in {one.name for one in found}]:
        log.warning(f"No training rows or no prompts for {len(absent)} of T0's sets: {', '.join(absent)}.")
    return found


def _check_p3(chosen: Sequence[_Set]) -> None:
    if from_p3 := [one for one in chosen if isinstance(one, _P3Set)]:
        from_p3[0].repository.check([one.name for one in from_p3])


def _mixed(name: str, data: sources.Data) -> list[str]:
    """A set with parts, such as babi, stands for those of them that are meant for finetuning."""
    mixture = parts.PARTED[name].mixture if parts.is_parted(name, data) else ()
    return [f"{name}:{part}" for part in mixture] or [name]


def _load(name: str, data: sources.Data, limit: int | None, prompts: str | Path | None) -> _RenderedSet:
    if ":" not in name and name not in (known := sources.known_sets(data)):
        if name in p3_sets.SETS or name in p3_sets.MIXTURES:
            raise UserError(f"Found no set named {name}. To read it from P3, write {p3_sets.PREFIX}{name}.")
        raise unknown("set", name, known)
    try:
        templates = [_BARE] if parts.split_part(name)[1] else load_templates(name, data, prompts)
    except sources.MissingSet:
        first = _read_rows(name, "train", data, "inputs")[:1]
        if not any("inputs" in row and "targets" in row for row in first):
            raise sources.MissingSet(
                f"{name} has no templates. Put a templates.yaml in its folder, give promptsource's `templates` "
                "folder with `prompts=`, or give its rows the fields inputs and targets."
            ) from None
        templates = [_BARE]
    splits = {"train": _read_rows(name, "train", data, templates[0].first_field)}
    if not splits["train"]:
        raise UserError(f"The train split of {name} has no rows. Give one that has, or leave the set out.")
    if _BARE in templates:
        _as_it_is(splits["train"][0])  # Token ids are refused before anything is written.
        columns.warn_of_odd_texts(splits["train"], ["inputs"])
    elif name not in sources.SETS:
        check_printed(templates, splits["train"])
    try:
        splits["validation"] = _read_rows(name, "validation", data, templates[0].first_field)
    except sources.MissingSet:
        log.info(f"{name} has no validation split, so it has no part in the held-out loss.")
    limits = {"train": limit, "validation": min(limit or VALIDATION_ROWS, VALIDATION_ROWS)}
    kept = {split: sample(range(len(rows)), Settings(limits[split])) for split, rows in splits.items() if rows}
    hashes = {split: [(n, _digest(splits[split][n])) for n in numbers] for split, numbers in kept.items()}
    return _RenderedSet(name, data, templates, kept, _digest([list(map(dataclasses.astuple, templates)), hashes]))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def _encode(tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]]) -> Ids:
    """A target gets the ids that it has after a word and a space, which are those that evaluation scores."""
    return {
        "inputs": tokenizer.encode_batch([inputs for inputs, _ in pairs]),
        "targets": encode_following(tokenizer, [f" {target}" for _, target in pairs]),
    }


def _write(writer: StoreWriter, tokenizer: Tokenizer, one: _Set, split: str) -> int:
    """Returns the bytes of text. Inputs get no EOS token, so in a decoder nothing parts them from the answer."""
    fields = {name: writer.field(split, name, add_eos=name == "targets") for name in FIELDS}
    stem, unknown_characters = fields["targets"].stem, collections.Counter[str]()
    done, size = writer.checkpoint().get(stem, (0, 0))  # So that stored text is not fetched again to be counted.
    if any(field.documents < done for field in fields.values()):  # The store has lost some of it.
        done, size = 0, 0
    for batch in one.batches(split, done):
        if any(field.documents < done + len(batch) for field in fields.values()):  # Or an earlier run stored it.
            for name, ids in _encode(tokenizer, batch).items():
                fields[name].append(ids[fields[name].documents - done :])
        done += len(batch)
        unknown_characters += count_unknown(tokenizer, itertools.chain(*batch))
        size += sum(len(f"{inputs} {target}".encode()) for inputs, target in batch)
        writer.save_checkpoint(**{stem: [done, size]})
    warn_of_counts(unknown_characters, f"{one.name}, {split}")
    if not done and split == "train":
        raise UserError(f"No prompt of {one.name} gives both inputs and a target for any row. Check its templates.")
    return size
