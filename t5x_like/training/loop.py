"""The training loop."""

import contextlib
import errno
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from t5x_like import machine, paths
from t5x_like.data.integrity import Watch
from t5x_like.data.loader import prefetch
from t5x_like.errors import UserError
from t5x_like.evaluation.results import forget_results_after
from t5x_like.finetuning.supply import TaskLoader
from t5x_like.progress import log, progress
from t5x_like.runtime import checkpoints, hosts
from t5x_like.runtime.compilations import keep_compilations
from t5x_like.runtime.config import Config
from t5x_like.runtime.mesh import make_mesh, platform_of, use_mesh
from t5x_like.runtime.run_folder import CONTINUATIONS, VALIDATION, RunFolder
from t5x_like.training import agreement, provenance, start
from t5x_like.training.feed import feed
from t5x_like.training.heldout import Heldout
from t5x_like.training.job import Job
from t5x_like.training.loggers import open_loggers
from t5x_like.training.optimisers import learning_rate
from t5x_like.training.speed import Speedometer, peak_flops
from t5x_like.training.step import Learner, State, all_finite
from t5x_like.training.stopping import stop_on_signals
from t5x_like.training.validation import Validation

_STEPS_AHEAD = 3  # Enough to keep the devices busy, and few enough that a stop does not wait long for them.


class Diverged(UserError):
    """Training became non-finite."""


class Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended training, and its last step is saved."""


class Result(NamedTuple):
    resumed_from: int
    step: int
    mesh: dict[str, int]


def train(config: Config | Job, out: str | Path) -> Result:
    """Trains into the folder `out`, from its latest checkpoint if it has one. Every host of a job must call it."""
    keep_compilations()
    job, run = config if isinstance(config, Job) else Job.of(config), RunFolder.named(out)
    mesh, steps = make_mesh(job.config.mesh), job.config.train.steps
    agreement.check_hosts(run, job, mesh)
    learner = job.learner(mesh)
    if isinstance(job.loader, TaskLoader):
        log.info(job.loader.describe(job.config.train.batch_size, steps))
    elif job.loader.supply.has_inputs:
        log.info("The data holds inputs and targets, so it is learnt as it is, with no objective.")

    with _ending_together(), _full_disk_named(run), provenance.claim(run), use_mesh(mesh):
        hosts.on_leader(lambda: provenance.check_resumable(run, job))
        if carried := hosts.on_leader(lambda: run.saved_steps() and run.read("run")["carried"]):
            agreement.check_shared(run)  # Or every checkpoint would seem damaged.
            done, state = start.resumed(run, learner)
            log.info(f"Resuming {run.path} from step {done:,} of {steps:,}.")
        else:
            done, (state, carried) = 0, start.initial_state(job, learner)
        heldout = Validation(job, mesh) if job.task else Heldout(job, mesh)
        watches = [Watch(store) for store in job.loader.supply.stores]
        if done < steps and hosts.is_leader():
            forget_results_after(run, done)
        hosts.on_leader(lambda: provenance.record(run, job, mesh, carried))
        agreement.check_shared(run)
        if done < steps:
            _name_devices(learner)
            state = _run_steps(job, run, learner, heldout, watches, state, done, carried)
        heldout.finish(run, state.params)
    return Result(done, steps, dict(mesh.shape))


def is_finished(run: RunFolder, job: Job) -> bool:
    """Whether `train` would find nothing to do."""
    if job.task and job.task.validation:
        return run.has(VALIDATION) and run.read(VALIDATION)["step"] == job.config.train.steps in run.saved_steps()
    if not job.loader.supply.has_validation:
        return job.config.train.steps in run.saved_steps()
    if not run.has(CONTINUATIONS) or not run.saved_steps():
        return False
    same_probe = Config.from_dict(run.read("run")["config"]).heldout == job.config.heldout
    return same_probe and run.read(CONTINUATIONS)["step"] == job.config.train.steps


def _run_steps(
    job: Job,
    run: RunFolder,
    learner: Learner,
    heldout: Heldout | Validation,
    watches: list[Watch],
    state: State,
    done: int,
    carried: dict[str, Any],
) -> State:
    config, train = job.config, job.config.train
    batches = feed(job, learner.mesh, train.batch_size, config.seed, carried["rows"] + done * train.batch_size)
    with (
        stop_on_signals(done) as stopping,
        open_loggers(run, config, done) as logs,
        checkpoints.writer(run, config.checkpoint) as saver,
        contextlib.closing(prefetch(batches)) as ready,
        progress(f"Training {run.path}", train.steps, done) as advance,
        contextlib.ExitStack() as tracing,
    ):

        def save() -> None:
            for watch in watches:
                watch.check()
            logs.sync()
            saver.save(step, state._asdict())

        seconds = hosts.on_leader(lambda: max((row["seconds"] for row in run.metrics()), default=0.0))
        speed = Speedometer(job.cost, peak_flops(config.model.compute_dtype)[0] * learner.mesh.size, seconds)
        traced = range(min(done + 3, train.steps), train.steps + 1)[: train.profile]  # The first two warm up.
        # The first step with no dropout. It is past the last unless train.dropout_off is set.
        calm = train.steps + 1 - round(train.dropout_off * train.steps * bool(config.model.dropout))
        tenth = -(-train.steps // (10 * train.log_every)) * train.log_every
        every = tenth if config.heldout.every is None else config.heldout.every or train.steps
        pending: dict[int, Any] = {}  # Metrics stay on the devices until there is a reason to wait for them.
        for step, batch in zip(range(done + 1, train.steps + 1), ready, strict=False):
            rate = learning_rate(train, step, carried["steps"])
            arguments = batch, rate, config.seed, carried["steps"] + step
            if step == max(calm, done + 1):
                learner = job.without_dropout().learner(learner.mesh)
            if step in (done + 1, calm):
                take_step = learner.compile(state, *arguments)  # Off the clock.
                speed.start()
            if traced and step == traced[0] and hosts.is_leader():
                jax.block_until_ready(state)
                folder = tracing.enter_context(paths.uploaded(run.tensorboard))
                tracing.enter_context(jax.profiler.trace(folder, create_perfetto_trace=True))
            state, pending[step] = take_step(state, *arguments)
            if traced and step == traced[-1]:
                jax.block_until_ready(state)
                tracing.close()

            if earlier := pending.get(step - _STEPS_AHEAD):
                earlier["loss"].block_until_ready()
            saver.check()
            last, stop = step == train.steps, stopping.reached(step)
            measuring = last or step % every == 0
            logging = measuring or step % train.log_every == 0
            saving = last or stop or step % config.checkpoint.every == 0 or step in config.checkpoint.milestones
            saving |= measuring and bool(job.task and job.task.validation)  # It may be the best.
            if not (logging or saving or step + 1 == calm):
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
                except Exception:  # It has shapes of its own, and may run out of memory where training does not.
                    if hosts.count() == 1:  # The others may not have failed, and would never join the save.
                        logs.write(row)
                        save()
                    raise
                logs.write(row)
            advance(len(found), f"loss {found[step]['loss']:.3f}")
            if saving:
                save()
            if stop:
                break
            speed.start()
    if stopping.asked:
        then = "finishes the run" if last else "resumes"
        raise Stopped(f"Interrupted, and saved step {step:,}. The same command {then}.")
    return state


def _name_devices(learner: Learner) -> None:
    """JAX falls back to the CPU with hardly a word, so a run says where it trains."""
    mesh, c = learner.mesh, learner.model.config
    kind = mesh.devices.flat[0].device_kind
    log.info(f"Using {mesh.size} x {kind} in {c.compute_dtype.name}, with {c.attention} attention.")
    if fault := machine.unused_gpus(platform_of(mesh)):
        log.warning(fault)


def _diverged(run: RunFolder, saver: checkpoints.Writer, step: int, cause: str) -> Diverged:
    saver.wait()
    kept = checkpoints.what_is_kept(run)
    return Diverged(
        f"Training became non-finite at step {step:,}: {cause}. {kept} Try a lower train.learning_rate, a longer "
        "train.warmup_steps, train.z_loss or train.optimizer.clip_norm."
    )


@contextlib.contextmanager
def _ending_together() -> Iterator[None]:
    """After an ending that every host reaches, none leaves before the leader has closed its files and its lock."""
    try:
        yield
    except (Diverged, Stopped):
        hosts.barrier()
        raise
    hosts.barrier()


@contextlib.contextmanager
def _full_disk_named(run: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"Cannot write in {run.path}: {error.strerror}. {checkpoints.what_is_kept(run)} "
            "Make room, and the same command resumes."
        ) from error
