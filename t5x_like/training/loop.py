"""The training loop."""

import contextlib
import functools
import math
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax

from t5x_like.data.loader import prefetch
from t5x_like.errors import UserError
from t5x_like.progress import log, progress
from t5x_like.runtime import checkpoints
from t5x_like.runtime.compilations import keep_compilations
from t5x_like.runtime.config import Config
from t5x_like.runtime.mesh import make_mesh, shard_batch, use_mesh
from t5x_like.runtime.run_folder import RunFolder
from t5x_like.training import provenance, start
from t5x_like.training.heldout import Heldout
from t5x_like.training.job import Job
from t5x_like.training.loggers import open_loggers
from t5x_like.training.optimisers import learning_rate
from t5x_like.training.speed import Speedometer, peak_flops
from t5x_like.training.step import Learner, State, all_finite

EVALUATION = "evaluation/continuation"


class Diverged(UserError):
    """Training became non-finite."""


class Result(NamedTuple):
    resumed_from: int
    step: int
    mesh: dict[str, int]


def train(config: Config | Job, out: str | Path) -> Result:
    """Trains into the folder `out`, from its latest checkpoint if it has one."""
    keep_compilations()
    job, run = config if isinstance(config, Job) else Job.of(config), RunFolder(Path(out).expanduser())
    mesh, steps = make_mesh(job.config.mesh), job.config.train.steps
    learner = job.learner(mesh)
    if job.loader.supply.has_inputs:
        log.info("The data holds inputs and targets, so it is learnt as it is, with no objective.")

    with provenance.claim(run), use_mesh(mesh):
        provenance.check_resumable(run, job)
        if resumed_from := max(checkpoints.saved_steps(run), default=0):
            log.info(f"Resuming {run.path} from step {resumed_from:,} of {steps:,}.")
            state, carried = start.restored(run, resumed_from, learner), run.read("run")["carried"]
        else:
            state, carried = start.initial_state(job, learner)
        heldout = Heldout(job, mesh)
        if resumed_from < steps:
            shutil.rmtree(run.path / "evaluation", ignore_errors=True)  # It was of the earlier last step.
        provenance.record(run, job, mesh, carried)
        if resumed_from < steps:
            state = _run_steps(job, run, learner, heldout, state, resumed_from)
        if heldout.probe and not (run.has(EVALUATION) and run.read(EVALUATION)["probe"] == heldout.probe.fingerprint):
            run.write(EVALUATION, {"step": steps, **heldout.continuations(state.params)})
    return Result(resumed_from, steps, dict(mesh.shape))


def is_finished(run: RunFolder, job: Job) -> bool:
    """Whether `train` would find nothing to do."""
    if not job.loader.supply.has_validation:
        return job.config.train.steps in checkpoints.saved_steps(run)
    if not run.has(EVALUATION) or not checkpoints.saved_steps(run):
        return False
    same_probe = Config.from_dict(run.read("run")["config"]).heldout == job.config.heldout
    return same_probe and run.read(EVALUATION)["step"] == job.config.train.steps


def _run_steps(job: Job, run: RunFolder, learner: Learner, heldout: Heldout, state: State, done: int) -> State:
    config, train, carried = job.config, job.config.train, run.read("run")["carried"]
    batches = job.loader.batches(train.batch_size, config.seed, carried["rows"] + done * train.batch_size)
    with (
        open_loggers(run, config, done) as write,
        checkpoints.writer(run, config.checkpoint) as saver,
        contextlib.closing(prefetch(shard_batch(batch, learner.mesh) for batch in batches)) as ready,
        progress(f"Training {run.path}", train.steps, done) as advance,
        _stop_signals() as stopping,
        contextlib.ExitStack() as tracing,
    ):
        seconds = max((row["seconds"] for row in run.metrics()), default=0.0)
        speed = Speedometer(job.cost, peak_flops(config.model.compute_dtype)[0] * learner.mesh.size, seconds)
        traced = range(min(done + 3, train.steps), train.steps + 1)[: train.profile]  # The first two warm up.
        # Unless forced, Orbax drops a save while the one before is still being written.
        save = functools.partial(saver.save_checkpointables_async, force=True)
        pending = {}  # Metrics stay on the devices until there is a reason to wait for them.
        for step, batch in zip(range(done + 1, train.steps + 1), ready, strict=False):
            rate = learning_rate(train, step, carried["steps"])
            arguments = batch, rate, config.seed, carried["steps"] + step
            if step == done + 1:
                Learner.step.lower(learner, state, *arguments).compile()  # Off the clock.
                speed.start()
            if traced and step == traced[0]:
                jax.block_until_ready(state)
                tracing.enter_context(jax.profiler.trace(run.tensorboard, create_perfetto_trace=True))
            state, pending[step] = learner.step(state, *arguments)
            if traced and step == traced[-1]:
                jax.block_until_ready(state)
                tracing.close()

            last, stop = step == train.steps, stopping.is_set()
            measuring = last or step % heldout.every == 0
            logging = measuring or step % train.log_every == 0
            saving = last or stop or step % config.checkpoint.every == 0 or step in config.checkpoint.milestones
            if not (logging or saving):
                continue
            found, pending = jax.device_get(pending), {}
            speed.stop(len(found))
            for number, metrics in found.items():
                if bad := [f"{name} is {value}" for name, value in metrics.items() if not math.isfinite(value)]:
                    raise _diverged(run, saver, number, " and ".join(bad))
            if (saving or measuring) and not all_finite(state):
                raise _diverged(run, saver, step, "some weights are not finite")
            if logging:
                row = {"step": step, **{name: float(value) for name, value in found[step].items()}}
                row |= {"learning_rate": rate, **speed.read(step)}
                try:
                    row |= heldout.measure(state.params) if measuring else {}
                except Exception:  # It has dense attention, and may run out of memory where training does not.
                    write(row)
                    save(step, state._asdict())
                    raise
                write(row)  # Before the save, since a resume cannot log this step again.
            advance(len(found), f"loss {found[step]['loss']:.3f}")
            if saving:
                save(step, state._asdict())
            if stop:
                raise KeyboardInterrupt(f"Interrupted, and saved step {step:,}. The same command resumes.")
            speed.start()
    return state


def _diverged(run: RunFolder, saver: checkpoints.Writer, step: int, cause: str) -> Diverged:
    saver.wait()
    saved = checkpoints.saved_steps(run)
    kept = f"The checkpoint of step {saved[-1]:,} is kept." if saved else "Nothing had been saved."
    return Diverged(
        f"Training became non-finite at step {step:,}: {cause}. {kept} Try a lower train.learning_rate, a longer "
        "train.warmup_steps, train.z_loss or train.optimizer.clip_norm."
    )


@contextlib.contextmanager
def _stop_signals() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM set the event, so that the loop can save first. A second one acts at once."""
    stopping = threading.Event()
    in_charge = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_charge}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def ask_to_stop(*_: object) -> None:
        stopping.set()
        restore()

    for number in usual:
        signal.signal(number, ask_to_stop)
    try:
        yield stopping
    finally:
        restore()
    if stopping.is_set():  # It came after the last step.
        raise KeyboardInterrupt("Interrupted, and saved the last step. The same command finishes the run.")
