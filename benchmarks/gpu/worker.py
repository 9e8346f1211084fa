"""The process of one check. `runner.py` starts it."""

import faulthandler
import gc
import importlib
import os
import sys
import traceback
from pathlib import Path

from benchmarks.gpu.report import Report, SkipError


def main(module: str, name: str, device: str, path: str, seconds: str, scratch: str) -> None:
    # Print where the check stands if it crashes, and just before it would be killed.
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(float(seconds) - 1, 1))
    os.chdir(scratch)
    report = Report(Path(path), name)
    try:
        check = importlib.import_module(module)
        if device == "cuda":
            import torch

            # As forkgym does for itself, so that its rivals do not wait for cuDNN's plans either.
            torch.backends.cuda.enable_cudnn_sdp(False)
        gc.freeze()  # or each collection between two cases would walk through all of torch
        check.run(device, report)
    except SkipError as error:
        report.skip(str(error))
    except Exception:
        report.fail(traceback.format_exc())
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(*sys.argv[1:])
