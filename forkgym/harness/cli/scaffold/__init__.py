"""`forkgym new`: an installable package with one environment, to change into one's own."""

import importlib.util
import json
import keyword
import random
import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from string import Template

from forkgym.core.errors import UsageError

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "train.toml": "train.toml",
    "init.py": "src/$package/__init__.py",
    "env.py": "src/$package/env.py",
    "test.py": "tests/test_env.py",
}
_ITEMS = "bolts nuts nails screws hinges clamps hooks pins springs washers valves pipes".split()


def create(given: str) -> tuple[Path, str]:
    """Write a new package to the folder `given`. Returns that folder and the environment's id."""
    folder = Path(given).expanduser()
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name := folder.name):
        raise UsageError(
            f"{name!r} cannot name a package. Use letters, digits and hyphens, as in my-env."
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists already. Give another name.")
    words = re.split("[-_]", name)
    package, cls = "_".join(words).lower(), "".join(w[0].upper() + w[1:] for w in words)
    found = importlib.util.find_spec(package)
    if keyword.iskeyword(package) or keyword.iskeyword(cls) or (found and found.origin):
        raise UsageError(f"Python has a word or a module {package!r} already. Give another name.")
    values = {"name": name, "package": package, "cls": cls, "id": f"{package}/{cls}-v0"}
    texts = {
        target: resources.files(__package__).joinpath(f"{source}.in").read_text("utf-8")
        for source, target in _FILES.items()
    }
    texts["src/$package/tasks.jsonl"] = "".join(json.dumps(row) + "\n" for row in _tasks())
    for target, text in texts.items():
        path = folder / Template(target).substitute(values)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(text).substitute(values), "utf-8")
    return folder, values["id"]


def _tasks() -> Iterator[dict[str, object]]:
    rng = random.Random(0)
    for number in range(160):
        stock = {item: rng.randint(2, 99) for item in rng.sample(_ITEMS, 3)}
        item = rng.choice([*stock])
        yield {
            "id": number,
            "split": "test" if number % 5 == 0 else "train",
            "question": f"How many {item} are in stock?",
            "stock": stock,
            "answer": str(stock[item]),
        }
