"""The share of the machine's matmul rate that a whole `sweep` of small runs reaches, start-up included.

python benchmarks/sweep.py STORE     # Prepared with --vocab-size 4096.

Four seeds of a causal decoder of 2 x 128 train for 240 steps of 16 x 128 tokens, and score 32 held-out examples at the
end. A short sweep compiles the programs first. Then the matmul rate, the plain command and the command with one worker
take turns. Prints one JSON object.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from timing import spread

GRID = """
from t5x_like import Grid

def get_grid():
    model = {"model.layers": 2, "model.width": 128, "model.heads": 4, "model.mlp_size": 320, "data.length": 128}
    run = {"train.steps": 240, "train.batch_size": 16, "heldout.every": 0, "heldout.examples": 32}
    return Grid({}, config="tiny", overrides=model | run, seeds=range(4))
"""
MATMUL = """
from t5x_like import machine
from t5x_like.training.speed import measured_flops
machine.keep_freed_memory()
print(max(measured_flops("float32") for _ in range(10)))
"""
SIDES = {"plain": [], "one_worker": ["--workers=1"]}


def printed(*words: str) -> Any:
    return json.loads(subprocess.run([sys.executable, *words], stdout=subprocess.PIPE, check=True).stdout)


def timed(*words: str) -> dict[str, float]:
    """Memory is that of the command's processes together, with the pages that they share counted once."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, *words], stdout=subprocess.DEVNULL) as command:
        while True:
            try:
                peak = max(peak, sum(x.memory_full_info().pss for x in (command, *command.children(recursive=True))))
                status = command.wait(timeout=2)
                break
            except (psutil.TimeoutExpired, psutil.NoSuchProcess):
                continue
    if status:
        sys.exit("The sweep failed.")
    return {"seconds": time.perf_counter() - start, "peak_bytes": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (grid := Path(folder, "grid.py")).write_text(GRID)
        sweep = "-m", "t5x_like", "sweep", str(grid), f"--config.data.path={args.store}", "--json"
        total = printed(*sweep, "--dry-run")
        for side in args.sides:
            printed(*sweep, *SIDES[side], "--seeds=0,1", "--config.train.steps=2", f"--out={folder}/{side}")
        rounds = []
        for number in range(args.rounds):
            rounds.append({"matmul_flops": printed("-c", MATMUL)})
            for side in args.sides:
                found = rounds[-1][side] = timed(*sweep, *SIDES[side], f"--out={folder}/{side}-{number}")
                found["tokens_per_second"] = total["tokens"] / found["seconds"]
                found["share_of_matmul_rate"] = total["flops"] / found["seconds"] / rounds[-1]["matmul_flops"]
    results = {side: {key: spread(x[side][key] for x in rounds) for key in rounds[0][side]} for side in args.sides}
    print(json.dumps({"matmul_flops": spread(x["matmul_flops"] for x in rounds), **results}))


if __name__ == "__main__":
    main()
