"""Each operation in plain PyTorch, with its fast twins beside it."""
