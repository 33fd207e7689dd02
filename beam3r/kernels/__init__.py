"""A folder for each operation: its definition in plain PyTorch, and its fast twins for the CPU and for GPUs."""

import os

# The GPU twins are written for fused multiply-adds. Triton 3.9 warns on stderr that this default will change.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
