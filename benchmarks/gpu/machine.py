"""Note the device and the versions that the other checks run on."""

import platform
from importlib.metadata import version

import torch

from benchmarks.gpu.report import Report, require


def run(device: str, report: Report) -> None:
    with report.case(device=device) as row:
        row["python"] = platform.python_version()
        for package in ("torch", "transformers", "peft", "trl"):
            row[package] = version(package)
        if device == "cuda":
            require(torch.cuda.is_available(), "torch sees no GPU. To rehearse, use --device cpu.")
            free, total = torch.cuda.mem_get_info()
            row["gpu"] = torch.cuda.get_device_name()
            row |= {"memory_gb": total / 2**30, "free_gb": free / 2**30}
