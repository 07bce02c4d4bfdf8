"""Turn text files, or a seqio Task or Mixture, into a token store.

Reads text, JSON, JSON Lines, CSV, TSV and Parquet: plain, gz, xz or zstd. See docs/data.md.
"""

import argparse
import dataclasses

from t5x_like.cli.options import emit
from t5x_like.errors import UserError
from t5x_like.progress import log

_FILE_OPTIONS = ("validation", "vocab_size", "vocab_type", "tokenizer", "text_field", "text_unit")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="*", metavar="INPUT", help="files, folders or globs")
    add("--out", required=True, metavar="DIR", help="the folder to write the store to")
    add("--validation", nargs="+", action="extend", metavar="INPUT", help="default: hold out some of the text")
    add("--vocab-size", type=int, metavar="N", help="ids of the vocabulary to train, specials included (default 32000)")
    add("--vocab-type", choices=("unigram", "bpe"), help="default: unigram")
    add("--tokenizer", metavar="NAME", help="a SentencePiece file, tokenizer.json, store or Hugging Face name")
    add("--text-field", metavar="F", help="the field or column that holds the text (default: text)")
    add("--text-unit", choices=("file", "paragraph", "line"), help="a document in a plain text file (default: file)")
    add("--task", metavar="NAME", help="a seqio Task or Mixture to store, in place of files")
    add("--module", metavar="M", help="the Python file or module that registers the Task")


def run(args: argparse.Namespace) -> None:
    from t5x_like.data.prepare import prepare, prepare_task

    options = {name: getattr(args, name) for name in _FILE_OPTIONS if getattr(args, name) is not None}
    if args.task and (args.inputs or options):
        extra = f"--{next(iter(options)).replace('_', '-')}" if options else args.inputs[0]
        raise UserError(f"A Task brings its own text and vocabulary. Remove {extra}, or --task.")
    if not args.task and (args.module or not args.inputs):
        raise UserError("Give either files (before --validation), or --task NAME --module M.")
    store = prepare_task(args.task, args.module, args.out) if args.task else prepare(args.inputs, args.out, **options)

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
    }
    lines = [
        f"Prepared {store.path} (fingerprint {store.fingerprint})",
        *(
            f"  {split:<12}{counts.documents:,} documents, {counts.tokens:,} tokens, {counts.bytes:,} bytes"
            for split, counts in [("train", train), ("validation", validation)]
        ),
        f"  {'vocabulary':<12}{size:,} ids, {bytes_per_token:.2f} bytes per token",
        f"  {'shared':<12}{shared:,} validation documents are also in training",
    ]
    emit(args, summary, "\n".join(lines))
