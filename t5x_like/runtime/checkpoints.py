"""Saving and restoring arrays with Orbax. A checkpoint has two parts, `params` and `opt_state`."""

import concurrent.futures
import contextlib
import json
import logging
import math
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orbax.checkpoint import v1 as ocp

from t5x_like.config.run import CheckpointConfig
from t5x_like.errors import UserError, is_out_of_memory
from t5x_like.progress import log
from t5x_like.runtime import hosts
from t5x_like.runtime.checksums import checksum
from t5x_like.runtime.run_folder import COMMITTED, VALIDATION, RunFolder
from t5x_like.storage import paths

_METADATA = "_CHECKPOINT_METADATA"
_OUT_OF_REACH = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED):|retry attempts failed"
)


def pick_step(run: RunFolder, step: int | None) -> int:
    """Returns `step` if it is saved. For None, it is the best of a validated task, and otherwise the latest."""
    if not (steps := run.saved_steps()):
        raise UserError(f"{run.path} has no checkpoint yet. Train it further, or lower checkpoint.every.")
    if step is not None and step not in steps:
        raise UserError(f"{run.path} has no checkpoint of step {step}. It has {', '.join(map(str, steps))}.")
    if step is not None:
        return step
    if (best := best_step(run)) is None and run.has("run") and (rule := run.record().best_by):
        log.warning(f"{run.metrics_file} has no {rule[0]} of a saved step, so the latest checkpoint is used.")
    return best or steps[-1]


def best_step(run: RunFolder) -> int | None:
    """Returns the first of the saved steps that has the best validation score. Any number is better than NaN."""
    if not run.has("run") or not (rule := run.record().best_by):
        return None
    (name, sign), saved = rule, set(run.saved_steps())
    scores = {row["step"]: sign * row[name] for row in run.iter_metrics(name) if row["step"] in saved}
    # If the best step's row is lost, the record that ended the run still names it.
    if (recorded := run.read_if_sound(VALIDATION).get("best_step")) in saved - scores.keys():
        return recorded
    return max(scores, key=lambda step: -math.inf if math.isnan(scores[step]) else scores[step], default=None)


def milestones(run: RunFolder) -> tuple[int, ...]:
    """Returns the steps that a run saves and never deletes, those that an earlier command named among them."""
    return run.record().config.checkpoint.milestones if run.has("run") else ()


def agreed_step(run: RunFolder, step: int | None) -> int:
    """Does `pick_step` for all hosts, since a run that is training may save between one host's look and another's."""
    return hosts.on_leader(lambda: pick_step(run, step))


def what_is_kept(run: RunFolder) -> str:
    """Says which checkpoint a run has left, for the message of an error."""
    saved = run.saved_steps()
    return f"The checkpoint of step {saved[-1]:,} is kept." if saved else "Nothing had been saved."


def restore(run: RunFolder, step: int, like: dict[str, Any]) -> dict[str, Any]:
    """Reads the parts that `like` has, straight into its shardings, whatever mesh wrote them."""
    found, cause = _read(run, step, like)
    if cause:
        raise UserError(
            f"Cannot read the checkpoint {_path(run, step)}: {cause}. If it is damaged, restore it from a copy, or "
            "choose another step."
        )
    return found


def holds(run: RunFolder, step: int, parts: dict[str, Any]) -> bool:
    """Says whether the checkpoint of a step was made of these very arrays."""
    try:
        stored = _checksums(_path(run, step))
    except (FileNotFoundError, ValueError, AttributeError) as error:
        raise UserError(
            f"The checkpoint {_path(run, step)} is damaged: {_first_line(error)}. Delete it, and save again."
        ) from error
    return stored == {name: int(checksum(part)) for name, part in parts.items()}


def _checksums(path: Path) -> dict[str, int]:
    return (json.loads((path / _METADATA).read_bytes()).get("custom_metadata") or {}).get("checksums", {})


def copy(run: RunFolder, target: RunFolder, step: int) -> None:
    """Gives another run a checkpoint. A kill leaves it either whole or as a leftover, which a writer clears away."""
    source, place = _path(run, step), _path(target, step)
    if paths.is_remote(place):
        paths.copy(source, place, last=COMMITTED)
    else:
        paths.copy(source, unfinished := place.with_name(f"{step}.orbax-checkpoint-tmp"))
        unfinished.rename(place)


def move(run: RunFolder, target: RunFolder, step: int) -> None:
    """Moves a checkpoint to another run, unless that has one of the step already."""
    source, place = _path(run, step), _path(target, step)
    if step in target.saved_steps():
        paths.discard(source, ".pruned", COMMITTED)
    elif paths.is_remote(place):
        paths.move(source, place, last=COMMITTED)
    else:
        place.parent.mkdir(exist_ok=True)
        source.rename(place)


def restore_latest(run: RunFolder, like: dict[str, Any], until: int | None = None) -> tuple[int, dict[str, Any]]:
    """Reads the newest sound checkpoint up to `until`, with its step. It is for the job that trains.

    Damaged ones that it meets are set aside.
    """
    causes: dict[int, str] = {}
    for step in (step for step in reversed(hosts.on_leader(run.saved_steps)) if until is None or step <= until):
        found, cause = _read(run, step, like)
        if not cause:
            break
        causes[step] = cause
        found.clear()  # Two states may not fit.
    else:
        newest = max(causes)
        raise UserError(
            f"Cannot read the checkpoint {_path(run, newest)}: {causes[newest]}. No earlier one can be read. Restore "
            f"it from a copy, or remove {run.checkpoints} to train from the start."
        )
    hosts.on_leader(lambda: _set_aside(run, causes, step))
    return step, found


def _read(run: RunFolder, step: int, like: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The parts, and what is wrong with them. Every host comes to the same verdict."""
    path, found, expected, cause = _path(run, step), {}, {}, ""
    alone = ocp.Context()  # Or the hosts whose shards are sound would wait in Orbax for one that has failed.
    alone.multiprocessing.primary_host, alone.multiprocessing.active_processes = hosts.index(), {hosts.index()}
    try:
        with alone:
            found = ocp.load_checkpointables(path, like)
        expected = dict(_checksums(path))
    except Exception as error:  # Orbax and TensorStore raise many types.
        chain = _causes(error)
        for link in reversed(chain):
            if isinstance(link, KeyboardInterrupt) or is_out_of_memory(link):
                raise link from None
        cause = _first_line(chain[-1])
        if any(map(_is_out_of_reach, chain)):
            raise UserError(
                f"Cannot reach the checkpoint {path}: {cause}. Check the network and your access, and try again."
            ) from error
    if first := hosts.first_of(cause):
        return found, first
    changed = [name for name in like if name in expected and int(checksum(found[name])) != expected[name]]
    return found, f"the checksum of its {' and '.join(changed)} has changed" if changed else ""


def _causes(error: BaseException) -> list[BaseException]:
    """Lists an error and its causes, the root last. Orbax wraps whatever stops a read, even Ctrl-C, in its own."""
    return [error, *_causes(error.__cause__)] if error.__cause__ else [error]


def _is_out_of_reach(error: BaseException) -> bool:
    """Such an error says nothing about the checkpoint, so it is no reason to give up its steps."""
    return isinstance(error, PermissionError | ConnectionError | TimeoutError) or bool(_OUT_OF_REACH.search(str(error)))


def _set_aside(run: RunFolder, causes: dict[int, str], sound: int) -> None:
    for step, cause in causes.items():
        aside = paths.set_aside(_path(run, step), ".damaged", COMMITTED)
        log.warning(
            f"The checkpoint of step {step:,} cannot be read: {cause}. Going back to step {sound:,}. "
            f"What is left of it is in {aside}."
        )


class Writer:
    """Saves in the background, one checkpoint at a time. Older ones go only once a newer one is whole."""

    def __init__(self, run: RunFolder, config: CheckpointConfig, thread: concurrent.futures.Executor) -> None:
        self._run, self._config, self._thread = run, config, thread
        self._writing: concurrent.futures.Future[None] | None = None

    def save(self, step: int, parts: dict[str, Any]) -> None:
        """Returns once the arrays have been copied off the devices."""
        self.wait()
        facts = {"checksums": {name: int(checksum(part)) for name, part in parts.items()}}
        with self._explained(step):
            response = ocp.save_checkpointables_async(_path(self._run, step), parts, custom_metadata=facts)
        self._writing = self._thread.submit(self._finish, step, response)

    def check(self) -> None:
        """Raises if a save has failed, without waiting."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _finish(self, step: int, response: Any) -> None:
        with self._explained(step):
            response.result()
        if hosts.is_leader():
            kept = {*self._config.milestones, *milestones(self._run), best_step(self._run)}
            for old in set(self._run.saved_steps()[: -self._config.keep]) - kept:
                paths.discard(_path(self._run, old), ".pruned", COMMITTED)

    @contextlib.contextmanager
    def _explained(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a failed write as a ValueError.
            if hosts.is_leader():  # Only the leader can be sure that it will not yet commit this save.
                for pause in (0, 1, 1):  # Orbax's other threads may still be writing, and make the folder again.
                    time.sleep(pause)
                    with contextlib.suppress(OSError):
                        _clear_leftovers(self._run)
            full = re.search("No space left on device|Disk quota exceeded|File too large", str(error))
            raise UserError(
                f"Cannot save step {step:,} in {self._run.checkpoints}: {full[0] if full else _first_line(error)}. "
                f"{what_is_kept(self._run)} {'Make room' if full else 'Fix that'}, and the same command resumes."
            ) from error


@contextlib.contextmanager
def writer(run: RunFolder, config: CheckpointConfig) -> Iterator[Writer]:
    """Yields a `Writer`. Only the job that trains may open one, since it clears away saves that were cut off."""
    hosts.on_leader(lambda: _clear_leftovers(run))
    logging.getLogger("absl").addFilter(_is_news)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        saver = Writer(run, config, thread)
        try:
            yield saver
        finally:
            saver.wait()


def _is_news(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a traceback of a failed write, which then reaches `Writer` as an exception."""
    return "_SignalingThread.run() raised" not in str(record.msg)


def _clear_leftovers(run: RunFolder) -> None:
    whole = set(map(str, run.saved_steps()))
    for folder in list(run.checkpoints.iterdir()) if run.checkpoints.exists() else ():
        if re.fullmatch(r"\d+(\.pruned|\.orbax-checkpoint-tmp.*)?", folder.name) and folder.name not in whole:
            paths.remove(folder)


def _path(run: RunFolder, step: int) -> Path:
    return paths.absolute(run.checkpoints) / str(step)


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0][:200].rstrip(".")
