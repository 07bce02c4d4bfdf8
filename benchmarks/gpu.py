"""Everything that needs a GPU, in under ten minutes and with no network: tests, benchmarks and a search of tile sizes.

python benchmarks/gpu.py --out results
python benchmarks/gpu.py --out results --rehearse     # The same steps on a CPU, at a tiny size.

Each result is added to results.jsonl in --out as soon as it exists, and all other output goes to log.txt. The same
command again does only the steps that have not yet succeeded. It exits with 1 if any is left.

Compiling takes most of the time, and needs cores and not the GPU. So the tests run while everything is compiled side
by side into the caches. Then each benchmark is timed with the GPU to itself, the most wanted first.
"""

import argparse
import concurrent.futures
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
NEEDED = ("jax", "flax", "optax", "orbax", "ml_collections", "xopen", "pytest", "hypothesis", "torch", "transformers")
COMPILING_SHARE = 0.45  # Of the time, at most.
TINY_EXPERTS = ["--turns=1", "--config.model.width=32", "--config.train.batch_size=1", "--config.data.length=32"]


class Step(NamedTuple):
    name: str
    words: list[str]  # What follows `python`.


def train_step(case: str, *flags: str) -> list[str]:
    return ["benchmarks/train_step.py", "--cases", case, *flags]


def steps(rehearse: bool, out: Path) -> tuple[list[list[Step]], list[Step]]:
    """Gives the lanes that run side by side, and then the steps that are timed."""
    tiny, tests = (
        ["--tiny"] if rehearse else [],
        ["-m", "pytest", "-q", "-m", "accelerator", "tests/test_accelerator.py"],
    )
    attention = ["benchmarks/attention.py", *(["--rehearse", "--length=128", "--heads=2"] if rehearse else [])]
    searches = ["benchmarks/tiles.py", "attention", "experts", "loss", *tiny]
    experts = ["benchmarks/experts.py", *(TINY_EXPERTS if rehearse else [])]
    timing = ["--json", "--rounds=1", f"--seconds={0.1 if rehearse else 3}", *tiny]

    def compile_only(case: str, side: str) -> Step:
        return Step(f"compile {case} {side}", train_step(case, "--side", side, "--seconds=0", *tiny))

    lanes = [
        [Step("tests", [*tests, f"--junitxml={out / 'tests.xml'}", *(["--rehearse"] if rehearse else [])])],
        [Step("doctor", ["-m", "t5x_like", "doctor", "--json"]), compile_only("llama_124m", "ours")],
        [compile_only("t5_base", "ours")],
        [compile_only("noncausal_1b", "ours")],
        [Step("compile tiles", [*searches, "--seconds=0"])],
        # torch compiles by running a step, and one model at a time leaves memory for the other lanes.
        [compile_only("t5_base", "transformers"), compile_only("llama_124m", "transformers")],
    ]
    timed = [
        Step("t5_base", train_step("t5_base", *timing, "--sides", "ours", "transformers")),
        Step("llama_124m", train_step("llama_124m", *timing)),
        Step("noncausal_1b", train_step("noncausal_1b", *timing)),
        Step("attention", [*attention, "--seconds=0.3"]),
        Step("tiles", searches),
        Step("experts", experts),
    ]
    return lanes, timed


class Runner:
    def __init__(self, out: Path, rehearse: bool) -> None:
        self._out, self._results, self._writing = out, out / "results.jsonl", threading.Lock()
        earlier = map(json.loads, self._results.read_text().splitlines() if self._results.exists() else [])
        self.done = {row["step"] for row in earlier if row.get("status") == "ok" and row["rehearsal"] == rehearse}
        self._rehearse, self._running, self._stopped = rehearse, set[int](), False
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "JAX_PLATFORMS": "cpu" if rehearse else "cuda,cpu",  # JAX then fails, and does not fall back to the CPU.
            "JAX_COMPILATION_CACHE_DIR": os.environ.get("JAX_COMPILATION_CACHE_DIR", str(out / ".compilations")),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
        }

    def run(self, some: list[Step], deadline: float) -> None:
        for step in some:
            if step.name not in self.done and not self._stopped:
                start = time.monotonic()
                status = self._status(step, deadline - start) if start < deadline else "no time"
                self._write(step, status=status, seconds=round(time.monotonic() - start, 1))
                if status == "ok":
                    self.done.add(step.name)

    def stop(self) -> None:
        self._stopped = True
        for group in list(self._running):
            _kill(group)

    def _status(self, step: Step, seconds: float) -> str:
        with (self._out / "log.txt").open("a") as log:
            options = {"cwd": ROOT, "env": self._environment, "stdout": subprocess.PIPE, "stderr": log, "text": True}
            with subprocess.Popen([sys.executable, *step.words], start_new_session=True, **options) as child:
                self._running.add(child.pid)
                (limit := threading.Timer(seconds, _kill, [child.pid])).start()
                for line in child.stdout:
                    try:
                        if result := json.loads(line):
                            self._write(step, result=result)
                    except ValueError:
                        print(f"{step.name}: {line}", end="", file=log, flush=True)
            self._running.remove(child.pid)
        out_of_time = limit.finished.is_set()
        limit.cancel()
        if step.name == "tests" and (file := self._out / "tests.xml").exists():
            cases = ElementTree.parse(file).iter("testcase")
            self._write(step, result={x.get("name"): next((part.tag for part in x), "passed") for x in cases})
            file.unlink()
        return "ok" if not child.returncode else "no time" if out_of_time else f"exited with {child.returncode}"

    def _write(self, step: Step, **fields: Any) -> None:
        line = json.dumps({"step": step.name, "rehearsal": self._rehearse, **fields})
        with self._writing, self._results.open("a") as file:
            print(line, file=file)
            print(line, flush=True)


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seconds", type=float, default=570, help="for everything (default: %(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, at a tiny size. Its timings mean nothing")
    args, start = parser.parse_args(), time.monotonic()
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        sys.exit(f"Install these first, from wheels if there is no network: {', '.join(missing)}.")
    args.out.mkdir(parents=True, exist_ok=True)
    runner, (lanes, timed) = Runner(args.out.resolve(), args.rehearse), steps(args.rehearse, args.out.resolve())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with concurrent.futures.ThreadPoolExecutor(min(len(lanes), os.cpu_count())) as threads:
        try:
            list(threads.map(runner.run, lanes, [start + COMPILING_SHARE * args.seconds] * len(lanes)))
            runner.run(timed, start + args.seconds)
        finally:
            runner.stop()
    wanted = [step.name for lane in [*lanes, timed] for step in lane if not step.name.startswith("compile")]
    if left := [name for name in wanted if name not in runner.done]:
        print(f"Not done: {', '.join(left)}. See {args.out / 'log.txt'}. The same command goes on.", file=sys.stderr)
    return int(bool(left))


if __name__ == "__main__":
    sys.exit(main())
