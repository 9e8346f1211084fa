"""The wheel, in a new environment outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import kit

pytestmark = pytest.mark.long


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def test_the_wheel_evaluates_without_torch_and_trains_with_it(tmp_path, tiny):
    built = run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", kit.ROOT)
    assert built.returncode == 0, built.stderr
    venv.create("new")
    python, forkgym = tmp_path / "new/bin/python", tmp_path / "new/bin/forkgym"
    install = ("install", "--no-compile", "--constraint", kit.ROOT / "constraints.txt")
    done = run(sys.executable, "-m", "pip", "--python", python, *install, *Path("dist").iterdir())
    assert done.returncode == 0, done.stderr

    assert "No module named 'torch'" in run(python, "-c", "import torch").stderr
    directory = ("--env", "forkgym/Directory-v0")
    assert "success 1.00" in run(forkgym, "eval", *directory, "--model", "oracle").stdout
    train = (
        forkgym,
        "train",
        *directory,
        "--model",
        tiny,
        "--steps",
        1,
        "--set",
        "validation.tasks=0",
    )
    refused = run(*train)
    assert refused.returncode == 2 and "[train]" in refused.stderr

    # Borrow torch from this environment instead of installing it again.
    (packages,) = Path("new/lib").glob("*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import forkgym; print(forkgym.__file__)").stdout.startswith(
        str(tmp_path)
    )
    assert "step 1/1" in run(*train, "--set", "sampling.max_tokens=2").stdout


def test_help_imports_nothing_heavy():
    result = run(sys.executable, "-X", "importtime", "-m", "forkgym", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "train" in result.stdout and "gymnasium" in imported
    assert not imported & {"torch", "transformers", "openai", "networkx"}
