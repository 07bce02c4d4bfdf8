"""Where metrics go beside metrics.jsonl. A logger is a context manager that yields a function of one row."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from t5x_like.errors import UserError, unknown
from t5x_like.runtime.config import Config
from t5x_like.runtime.run_folder import RunFolder

Write: TypeAlias = Callable[[dict[str, Any]], object]
Logger: TypeAlias = Callable[[RunFolder, Config, int], Iterator[Write]]
_REGISTER: dict[str, Logger] = {}


def register(name: str) -> Callable[[Logger], Logger]:
    """Lets `train.loggers` name a generator of (run, config, first step) that yields its writing function once."""

    def add(logger: Logger) -> Logger:
        _REGISTER[name] = logger
        return logger

    return add


@register("tensorboard")
def tensorboard(run: RunFolder, config: Config, resumed_from: int) -> Iterator[Write]:
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(run.tensorboard), purge_step=resumed_from + 1) as writer:
        yield lambda row: [writer.add_scalar(name, value, row["step"]) for name, value in row.items() if name != "step"]


@register("wandb")
def weights_and_biases(run: RunFolder, config: Config, resumed_from: int) -> Iterator[Write]:
    """WANDB_PROJECT and W&B's other variables apply as usual."""
    try:
        import wandb
    except ImportError:
        raise UserError("Weights & Biases is not installed. Install the extra: pip install '.[wandb]'.") from None
    path = run.path.resolve()
    identity, name = hashlib.sha256(bytes(path)).hexdigest()[:16], "/".join(path.parts[-2:])
    with wandb.init(id=identity, name=name, dir=path, config=config.to_dict(), resume="allow") as session:
        session.define_metric("*", step_metric="step")  # W&B's own step cannot go back, as a resumed run's does.
        yield session.log


def get_logger(name: str) -> Logger:
    if name not in _REGISTER:
        raise unknown("logger", name, _REGISTER)
    return _REGISTER[name]


@contextlib.contextmanager
def open_loggers(run: RunFolder, config: Config, resumed_from: int) -> Iterator[Write]:
    run.rewind_metrics(resumed_from)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(run.metrics_file.open("a", encoding="utf-8"))
        opened = (
            contextlib.contextmanager(get_logger(name))(run, config, resumed_from) for name in config.train.loggers
        )
        others = [stack.enter_context(logger) for logger in opened]

        def write(row: dict[str, Any]) -> None:
            print(json.dumps(row), file=file, flush=True)
            for other in others:
                other(row)

        yield write
