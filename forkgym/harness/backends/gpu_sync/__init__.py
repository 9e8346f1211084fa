"""Send full weights from the learner's GPU straight to vLLM's, over NCCL or CUDA IPC."""
