"""The time of `make demo` in a fresh clone, with the install, and with no package or program cached.

python benchmarks/demo.py HEAD OTHER_COMMIT

The commits take turns. Prints one JSON object, in which `over_last` is a commit's time over that of the last named.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import spread

ROOT = Path(__file__).resolve().parents[1]


def measure(commit: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        clone, seconds = Path(folder, "clone"), {}
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, clone], check=True)
        subprocess.run(["git", "checkout", "--quiet", commit], cwd=clone, check=True)
        for goal in ("install", "demo"):
            start, empty = time.monotonic(), os.environ | {"XDG_CACHE_HOME": f"{folder}/cache"}
            subprocess.run(["make", goal], cwd=clone, env=empty, stdout=sys.stderr, check=True)
            seconds[goal] = time.monotonic() - start
    return seconds | {"both": sum(seconds.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    args, results = parser.parse_args(), {}
    rounds = [{commit: measure(commit) for commit in args.commits} for _ in range(args.rounds)]
    for commit in args.commits:
        results[commit] = {part: spread(turn[commit][part] for turn in rounds) for part in rounds[0][commit]}
        results[commit]["over_last"] = spread(turn[commit]["both"] / turn[args.commits[-1]]["both"] for turn in rounds)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
