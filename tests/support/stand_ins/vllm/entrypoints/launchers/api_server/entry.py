"""Takes the place of vLLM's server where a test needs one that fails. It has only `/health`."""

import os
import sys

import uvicorn
from forkgym_guard import SecretPath
from starlette.responses import JSONResponse

print("flags:", sys.argv[1:], "secret path:", os.environ["FORKGYM_VLLM_SECRET"], flush=True)
if os.path.exists("broken"):
    print("WARNING 01-01 00:00:00 A low limit can cause OSError: Too many open files")
    print("ValueError: the engine has no memory", *["a frame"] * 40, sep="\n", flush=True)
    sys.exit("RuntimeError: see the root cause above")

facts = {"pid": os.getpid(), "cards": os.environ.get("CUDA_VISIBLE_DEVICES")}
host, port = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--host", "--port"))
access_log = "--disable-uvicorn-access-log" not in sys.argv
app = SecretPath(JSONResponse(facts))
uvicorn.run(app, host=host, port=int(port), lifespan="off", access_log=access_log, backlog=8)
