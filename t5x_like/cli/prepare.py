"""Turn text files, a data set on the hub, a seqio Task or Mixture, or prompted sets into a token store.

Reads text, JSON, JSON Lines, CSV, TSV, Excel and Parquet: plain, gzip, xz, zstd or bzip2.
See docs/data.md and docs/multitask.md.
"""

import argparse
import dataclasses
import decimal
import re

from t5x_like.cli.options import emit, positive
from t5x_like.progress import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="files, folders, globs, gs:// or hf:// URLs, or hub:OWNER/NAME/CONFIG",
    )
    add("--out", required=True, metavar="DIR", help="a folder, gs:// or s3:// path to write the store to")
    add("--validation", nargs="+", action="extend", metavar="INPUT", help="default: hold out some of the text")
    add("--max-tokens", type=_count, metavar="N", help="stop at this many training tokens, such as 1e9 or 500M")
    add("--revision", metavar="REV", help="the branch, tag or commit of a data set on the hub (default: main)")
    add("--vocab-size", type=int, metavar="N", help="ids of the vocabulary to train, specials included (default 32000)")
    add("--vocab-type", choices=("unigram", "bpe"), help="default: unigram")
    add("--tokenizer", metavar="NAME", help="a SentencePiece file, tokenizer.json, store or Hugging Face name")
    add("--text-field", metavar="F", help="the field or column of the text, or several as in text,body (default: text)")
    add("--text-unit", choices=("file", "paragraph", "line"), help="a document in a plain text file (default: file)")
    add("--split-on", metavar="TEXT", help="text that stands between documents, such as '<|endoftext|>'")
    add("--spans-field", metavar="F", help="the field of each text's [start, stop] spans, for salient_spans")
    add("--shard", type=_shard, metavar="I/N", help="do part I, from 0, of N; the last job to end joins them")
    add("--task", metavar="NAME", help="a seqio Task or Mixture to store, in place of files")
    add("--module", metavar="M", help="the Python file or module that registers the Task")
    add = parser.add_argument_group("multitask finetuning").add_argument
    add("--multitask", action="store_true", help="store a mixture of prompted sets; needs --tokenizer MODEL")
    add("--data", metavar="DIR", help="a folder of SET/SPLIT.jsonl files, or tfds, or hub (the default)")
    add("--sets", metavar="A,B", help="default: those of T0's mixture that the data has, and that are not held out")
    add("--held-out", metavar="A,B", help="the suites and sets that will be scored (default: t0,eai,babi)")
    add("--allow-held-out", action="store_true", default=None, help="train on held-out sets all the same")
    add("--limit", type=positive, metavar="N", help="a fixed sample of N rows of each set")
    add("--prompts", metavar="DIR", help="promptsource's templates (default: `prompts` inside or beside --data)")


def _count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?(?:e\d{1,2})?)([kmbt]?)", text.strip().lower().replace("_", ""))
    count = decimal.Decimal(match[1]) * 1000 ** ("", "k", "m", "b", "t").index(match[2]) if match else 0
    if count < 1 or count != int(count):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, such as 50000, 1e9 or 2.5B, not '{text}'")
    return int(count)


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)):
        raise argparse.ArgumentTypeError(f"must be this job's number and the number of jobs, as in 0/4, not '{text}'")
    return int(match[1]), int(match[2])


def _tell_of_shards(args: argparse.Namespace) -> None:
    from t5x_like.data.store import MANIFEST, as_ranges, missing_shards
    from t5x_like.storage.paths import as_path

    (shard, shards), out = args.shard, as_path(args.out)
    missing = missing_shards(out, shards)
    missing = [] if (out / MANIFEST).exists() else missing  # Another job has just joined and removed them.
    state = f"still lacks the shards {as_ranges(missing)}" if missing else "is being joined by another job"
    emit(args, {"shard": shard, "shards": shards, "missing": missing}, f"Prepared shard {shard}. {out} {state}.")


def run(args: argparse.Namespace) -> None:
    from t5x_like.commands.prepare import PrepareOptions, prepare
    from t5x_like.data.files.texts import Names

    options = {name: getattr(args, name) for name in PrepareOptions.__annotations__}
    options["validation"] = args.validation and Names(args.validation)
    store = prepare(Names(args.inputs), args.out, shard=args.shard, **options)
    if store is None:
        _tell_of_shards(args)
        return
    train, validation = store.counts("train"), store.counts("validation")
    shared = sum(source.shared_documents for source in store.sources)
    size, bytes_per_token = store.tokenizer.vocabulary.size, train.bytes / max(train.tokens, 1)
    if shared:
        log.warning(f"Validation documents that are also in training: {shared:,}. Remove them, or scores will flatter.")
    summary = {
        **dataclasses.asdict(train),
        "fingerprint": store.fingerprint,
        "bytes_per_token": bytes_per_token,
        "vocab_size": size,
        "validation": dataclasses.asdict(validation),
        "shared_documents": shared,
        "weights": {source.name: source.weight for source in store.sources},
    } | ({"revisions": store.revisions} if store.revisions else {})
    lines = [
        f"Prepared {store.path} (fingerprint {store.fingerprint})",
        *(
            f"  {split:<12}{counts.documents:,} documents, {counts.tokens:,} tokens, {counts.bytes:,} bytes"
            for split, counts in [("train", train), ("validation", validation)]
        ),
        f"  {'vocabulary':<12}{size:,} ids, {bytes_per_token:.2f} bytes per token",
        f"  {'shared':<12}{shared:,} validation documents are also in training",
    ]
    if args.multitask:  # The sets' own splits are taken as they are, and not compared.
        del summary["shared_documents"]
        total = sum(source.weight for source in store.sources)
        shares = (f"{source.name} {source.weight / total:.1%}" for source in store.sources)
        lines[-1] = f"  {'drawn':<12}{', '.join(shares)}"
    emit(args, summary, "\n".join(lines))
