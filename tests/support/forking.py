"""Forking through the viewer's server, and an environment to fork."""

import contextlib
import hashlib
import json
import shutil
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import forkgym
from forkgym.harness.viewer.forking.forker import Forker
from forkgym.harness.viewer.forking.settings import ForkOptions
from forkgym.harness.viewer.workbench import Workbench
from tests.support import viewing

DICE = '''
import os, subprocess, sys, time
import forkgym

class Dice(forkgym.ToolEnv):
    """Roll, and say the last roll."""

    def load_tasks(self):
        splits = {"a": "train", "b": "train", "held": "test"}
        return [{"id": id, "split": split, "word": id} for id, split in splits.items()]

    def start(self, task):
        print("An environment may print.")
        self.last = None
        return f"Roll for {task['word']}."

    @forkgym.tool
    def roll(self, times: int = 1, note: str = "") -> str:
        """Roll a die."""
        self.reward(0.25)
        self.last = str(self.np_random.integers(10**9))
        return f"You rolled {self.last}"

    @forkgym.tool
    async def hang(self, file: str) -> str:
        """Block the event loop, with a process of its own."""
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
        with open(file, "w") as pids:
            pids.write(f"{os.getpid()} {helper.pid}")
        time.sleep(120)

    @forkgym.tool
    def die(self) -> str:
        """End the process."""
        os._exit(7)

    def score(self, answer):
        return float(answer == self.last)
'''


def rolls_twice(task, messages):
    """A script for `Dice` that rolls twice, and then fails."""
    return "roll()" if sum(message.role == "tool" for message in messages) < 2 else "wrong"


def dice_run(out="run", **settings):
    """An evaluation of `Dice`, whose file is in the run's own folder."""
    Path(out).mkdir(parents=True)
    Path(out, "dice.py").write_text(DICE)
    usual = {"env": f"{out}/dice.py:Dice", "model": rolls_twice, "split": "train", "quiet": True}
    forkgym.evaluate(**usual | settings, out=out)
    shutil.rmtree(Path(out, "__pycache__"), ignore_errors=True)


def contents(folder):
    """Every path below a folder, with a hash of each file."""
    return {
        path: path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
        for path in Path(folder).rglob("*")
    }


class Refused(Exception):
    pass


class Client:
    """Asks a viewer about one tree, as its page does."""

    def __init__(self, url, folder, tree, run="."):
        self.url, self.folder, self.about = url, folder, {"run": run, "tree": tree}

    def ask(self, name, **query):
        return self._open(f"{self.url}api/{name}?{urllib.parse.urlencode(self.about | query)}")

    def post(self, name, headers=(), **body):
        headers = {"Content-Type": "application/json", **dict(headers)}
        data = json.dumps(self.about | body).encode()
        return self._open(urllib.request.Request(f"{self.url}do/{name}", data, headers))

    def _open(self, request):
        try:
            with urllib.request.urlopen(request) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise Refused(f"{error.code} {error.read().decode()}") from None

    def turns(self):
        return [turn["id"] for turn in self.ask("tree")["turns"]]

    def shown(self):
        """The tree with its branches, as a new viewer would read it."""
        return Workbench(self.folder).tree(self.about["run"], self.about["tree"])

    def branch(self, branch_id, until=lambda branch: not branch["doing"]):
        """A branch's row, once it has stopped growing."""
        for _ in range(2400):
            (row,) = (row for row in self.ask("branches")["branches"] if row["id"] == branch_id)
            if until(row):
                return row
            time.sleep(0.05)
        raise TimeoutError(row)

    def type(self, turn, text, **more):
        return self.branch(self.post("fork", turn=turn, reply={"text": text}, **more)["branch"])

    def start_sampling(self, turn, after=False, **model):
        model = {"source": "run", "name": "model", "temperature": 1} | model
        return self.post("fork", turn=turn, after=after, model=model)["branch"]

    def sample(self, turn, **model):
        return self.branch(self.start_sampling(turn, **model))


@contextlib.contextmanager
def forking(folder="run", task="a", set_name="trees", step=None, **options):
    """A client of a viewer with --fork, at a task's tree, or at the first one."""
    keys = viewing.tree_keys(folder, set_name, step)
    with viewing.served(folder, Forker(ForkOptions(**options))) as url:
        yield Client(url, folder, keys[task] if task else next(iter(keys.values())))


def roll_of(client, turn):
    return client.shown().turn(turn).observation[0].content.split()[-1]


def solve(client, turn):
    """Type a roll in place of a turn, and then the right answer."""
    (rolled,) = client.type(turn, "roll(times=2)")["turns"]
    return client.type(rolled, roll_of(client, rolled), after=True)
