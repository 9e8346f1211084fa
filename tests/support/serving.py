"""Servers in processes of their own. It imports no torch, so the peers' tests can use it."""

import contextlib
import json
import os
import subprocess
import sys
import time
import urllib.request


@contextlib.contextmanager
def process(*command, **variables):
    """Its first line holds its address."""
    words = [sys.executable, *map(str, command)]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, text=True, env=os.environ | variables
    ) as p:
        try:
            p.url = next(word for word in p.stdout.readline().split() if word.startswith("http"))
            yield p
        finally:
            p.terminate()


def served(env, *flags, **variables):
    return process("-m", "forkgym", "serve", env, "--port", 0, *flags, **variables)


def page(url):
    with urllib.request.urlopen(url) as response:
        return json.load(response)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
