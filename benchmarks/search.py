"""Search's recall beside bm25s's, and its speed and memory on a large corpus.

    python benchmarks/search.py hotpot_dev_distractor.json.gz [PASSAGES]

The large corpus is the file's paragraphs, and passages made of three of their sentences each.
Its vocabulary is small, which makes every word's list of passages long, and queries slower.
"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import bm25s
import psutil
import Stemmer

from forkgym import Message, ToolCall
from forkgym.envs import Passage, Retriever, Search, read_tasks
from forkgym.envs.env import prepare

EPISODES = 1024


class Fixed(Retriever):
    """Shows what an episode costs when there is nothing to serve."""

    def search(self, query, count):
        return [Passage("Title", "word " * 80)] * count


def searched(env, row, index):
    """The titles that the model is shown for the bare question, and the step's seconds."""
    env.reset(options={"task": index})
    call = Message("assistant", tool_calls=(ToolCall("search", {"query": row["question"]}),))
    started = time.perf_counter()
    shown = env.step(call)[0]
    seconds = time.perf_counter() - started
    titles = [title for title, _ in row["context"] if f"\n[{title}] " in f"\n{shown}"]
    return titles, seconds


def recall(rows, found):
    needed = [{title for title, _ in row["supporting_facts"]} for row in rows]
    return statistics.fmean(len(n & set(f)) / len(n) for n, f in zip(needed, found, strict=True))


def recalls(rows):
    env = Search(data=rows)
    ours = recall(rows, [searched(env, row, n)[0] for n, row in enumerate(rows)])
    pool = sorted({(title, "".join(lines)) for row in rows for title, lines in row["context"]})
    options = {"stopwords": "en", "stemmer": Stemmer.Stemmer("english"), "show_progress": False}
    peer = bm25s.BM25()
    peer.index(bm25s.tokenize([" ".join(each) for each in pool], **options), show_progress=False)
    queries = bm25s.tokenize([row["question"] for row in rows], **options)
    hits, _ = peer.retrieve(queries, k=5, show_progress=False)
    return ours, recall(rows, [[pool[n][0] for n in numbers] for numbers in hits])


def write_corpus(rows, path, size):
    real = {title: lines for row in rows for title, lines in row["context"]}
    sentences, titles = [line for lines in real.values() for line in lines], list(real)
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(size):
            title = titles[number % len(titles)]
            lines = real[title] if number < len(real) else rng.sample(sentences, 3)
            title = title if number < len(real) else f"{title} {number}"
            file.write(json.dumps({"title": title, "text": " ".join(lines)}) + "\n")


def private_mib():
    """Without the index's mapped pages, which the system shares and may drop."""
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 2**20


def scale(rows, corpus, size):
    write_corpus(rows, corpus, size)
    env = Search(data=rows, corpus=corpus)
    started = time.perf_counter()
    env.reset()
    print(f"{size} passages indexed in {time.perf_counter() - started:.0f} s")
    times = sorted(1000 * searched(env, row, n)[1] for n, row in enumerate(rows))
    median, high = statistics.median(times), times[int(0.95 * len(times))]
    print(f"a search step: median {median:.1f} ms, 95% within {high:.1f}, longest {times[-1]:.1f}")
    tasks, live = prepare(env, rows), []
    # As in the rollout loop, each episode has an environment, and so a thread, of its own.
    for name, options in (("the index", {"corpus": corpus}), ("no index", {"retriever": Fixed()})):
        before = private_mib()
        for number in range(EPISODES):
            live.append(Search(**options))
            searched(live[-1], rows[number % len(rows)], tasks[number % len(rows)])
        each = (private_mib() - before) * 1024 / EPISODES
        print(f"{EPISODES} live episodes with {name}: {each:.0f} KiB each, from {before:.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FORKGYM_CACHE"] = folder
        rows = read_tasks(sys.argv[1])
        print(
            "recall of supporting paragraphs at 5: forkgym {:.3f}, bm25s {:.3f}".format(
                *recalls(rows)
            )
        )
        scale(rows, Path(folder, "corpus.jsonl"), int(sys.argv[2]) if sys.argv[2:] else 10**6)
