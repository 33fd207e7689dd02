"""What the Numba twins share."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numba
import numpy as np

if TYPE_CHECKING:  # the writer runs without PyTorch
    from torch import Tensor


def compiled(*signature: Any, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Numba's decorator, without the interpreter lock, and with a cache wherever one can be written."""

    def decorate(function: Callable[..., Any]) -> Any:
        compile_ = partial(numba.njit, *signature, nogil=True, **options)
        try:
            return compile_(cache=True)(function)
        except RuntimeError:  # the package and the home folder are both read-only
            return compile_()(function)

    return decorate


# Reordered sums let loops vectorise; NaN and infinity keep their meaning.
jit = compiled(fastmath={"reassoc", "contract", "arcp", "nsz"}, error_model="numpy")

# Casts inside compiled code, where they mix freely with Python's numbers.
float32: Any = numba.float32
int32: Any = numba.int32
uint32: Any = numba.uint32
uint64: Any = numba.uint64


def array(tensor: "Tensor") -> np.ndarray:
    return tensor.detach().contiguous().numpy()
