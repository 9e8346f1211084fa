"""Time the grading of HumanEval's reference solutions, beside a run with no sandbox at all.

python benchmarks/code_grading.py HumanEval.jsonl.gz
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from forkgym import read_trees
from forkgym.envs import read_tasks


def through_forkgym(data):
    with tempfile.TemporaryDirectory() as out:
        flags = ["--env", "forkgym/Code-v0", "--model", "oracle", "--data", data, "--out", out]
        subprocess.run(
            [sys.executable, "-m", "forkgym", "eval", *flags], check=True, capture_output=True
        )
        return sum(episode.reward for tree in read_trees(out) for episode in tree.scored())


def plain(data):
    """The authors' way: solution and tests in one process. The solutions are the benchmark's."""

    def passes(row):
        solution = row["prompt"] + row["canonical_solution"]
        program = f"{solution}\n{row['test']}\ncheck({row['entry_point']})"
        return subprocess.run([sys.executable, "-c", program]).returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return sum(pool.map(passes, read_tasks(data)))


if __name__ == "__main__":
    seconds = []
    for way in (through_forkgym, plain):
        started = time.perf_counter()
        passed = way(sys.argv[1])
        seconds.append(time.perf_counter() - started)
        print(f"{way.__name__}: {passed:g} passed in {seconds[-1]:.1f} s")
    print(f"ratio {seconds[0] / seconds[1]:.1f}")
