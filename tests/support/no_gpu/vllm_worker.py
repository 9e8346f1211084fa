"""A `--worker-extension-cls` that lets vLLM's own code for receiving weights run on a CPU."""

from vllm.distributed.device_communicators import pynccl
from vllm.distributed.weight_transfer import ipc_engine, nccl_common, nccl_engine
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from tests.support import no_gpu

ipc_engine.torch = nccl_common.torch = nccl_engine.torch = no_gpu.Torch()
pynccl.current_stream = no_gpu.stream
ipc_engine.rebuild_cuda_tensor = no_gpu.rebuild
_setup_kernel = UnquantizedFusedMoEMethod._setup_kernel


def _setup_and_repack(self, layer, w13, w2):
    """The CPU build repacks experts for its kernel only at its start. GPUs' do so at each load."""
    is_reload = self.moe_kernel is not None
    _setup_kernel(self, layer, w13, w2)
    if is_reload:
        self.moe_kernel.fused_experts.process_weights_after_loading(layer)


UnquantizedFusedMoEMethod._setup_kernel = _setup_and_repack


class Extension:
    """Importing it is all that is needed."""
