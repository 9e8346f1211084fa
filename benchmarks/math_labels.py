"""Compare Math's verdicts with the labels that GSM8K's authors gave to four models' solutions.

python benchmarks/math_labels.py example_model_solutions.jsonl.gz
"""

import sys
import tempfile

import forkgym
from forkgym.envs import read_tasks

MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


def disagreements(rows, model):
    """Each solution is given as the whole reply."""

    def reply(task, messages):
        return rows[int(task.id)][model]["solution"]

    data = [
        {"id": n, "question": r["question"], "answer": r["ground_truth"]}
        for n, r in enumerate(rows)
    ]
    with tempfile.TemporaryDirectory() as out:
        forkgym.evaluate(env="forkgym/Math-v0", model=reply, data=data, out=out, quiet=True)
        ends = [tree.episodes()[0].last for tree in forkgym.read_trees(out)]
    return [
        (number, row[model]["is_correct"], end.error or end.details)
        for number, (row, end) in enumerate(zip(rows, ends, strict=True))
        if end.success != row[model]["is_correct"]
    ]


if __name__ == "__main__":
    rows = read_tasks(sys.argv[1])
    for model in MODELS:
        found = disagreements(rows, model)
        print(f"{model}: {len(rows) - len(found)} of {len(rows)} agree", *found, sep="\n  ")
