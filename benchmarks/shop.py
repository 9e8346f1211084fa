"""Time Shop's steps and forks with each driver, on the oracle's episodes.

python benchmarks/shop.py
"""

import time

import forkgym
from forkgym import Message
from forkgym.envs import Shop


def solutions(count):
    env = Shop()
    for index in range(count):
        _, info = env.reset(options={"task": f"test-{index}"})
        messages, replies = [*map(Message.from_dict, info["messages"])], []
        while "success" not in info:
            replies.append(Shop.oracle(env.task, messages))
            info = env.step(replies[-1])[4]
            messages += [replies[-1], *map(Message.from_dict, info["messages"])]
        yield env.task, replies


def measure(driver, episodes):
    """Steps a second, counting the time of resets, and the seconds of a fork in mid-episode."""
    env = Shop(driver=driver)
    env.reset()  # imports, and the browser's start
    started = time.perf_counter()
    for task, replies in episodes:
        env.reset(options={"task": task})
        assert [env.step(reply)[1] for reply in replies][-1] == 1
    rate = sum(len(replies) for _, replies in episodes) / (time.perf_counter() - started)
    env.reset(options={"task": task})
    for reply in replies[:5]:
        env.step(reply)
    started = time.perf_counter()
    for _ in range(5):
        forkgym.fork(env).close()
    fork = (time.perf_counter() - started) / 5
    env.close()
    print(f"{driver}: {rate:.0f} steps a second; a fork after 5 turns takes {1000 * fork:.1f} ms")
    return rate


if __name__ == "__main__":
    episodes = list(solutions(200))
    print(f"ratio {measure('plain', episodes) / measure('chromium', episodes[:10]):.0f}")
