"""A folder for each operation: its definition in plain PyTorch, and its fast twins for the CPU and for GPUs."""
