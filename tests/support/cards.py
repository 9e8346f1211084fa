"""Cards that are only listed: a program that answers in the place of `nvidia-smi`."""

import os

from tests.support import kit

STAND_INS = kit.ROOT / "tests/support/stand_ins"
"""On the import path, it has a `vllm` that starts at once and samples nothing."""


def uuid(index):
    return f"GPU-{index}fffffff-0000-1111-2222-333333333333"


def list_cards(monkeypatch, folder, *gibibytes):
    rows = [f"{n}, {uuid(n)}, {size * 1024}, {size * 1024}" for n, size in enumerate(gibibytes)]
    program = folder / "bin/nvidia-smi"
    program.parent.mkdir(exist_ok=True)
    program.write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
