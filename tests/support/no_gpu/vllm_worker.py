"""A `--worker-extension-cls` that lets vLLM's own code for receiving weights run on a CPU."""

from vllm.distributed.device_communicators import pynccl
from vllm.distributed.weight_transfer import ipc_engine, nccl_common, nccl_engine

from tests.support import no_gpu

ipc_engine.torch = nccl_common.torch = nccl_engine.torch = no_gpu.Torch()
pynccl.current_stream = no_gpu.stream
ipc_engine.rebuild_cuda_tensor = no_gpu.rebuild


class Extension:
    """Importing it is all that is needed."""
