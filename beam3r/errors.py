"""The failures that users are meant to see: bad input, and too little memory."""


class InputError(ValueError):
    """An image, plan, bundle or option that cannot be used. The message is one line and names the cause."""


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch reports it as a RuntimeError, on the CPU and on a GPU."""
    said = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("allocate memory", "out of memory")
    )
    return said or isinstance(error, MemoryError)
