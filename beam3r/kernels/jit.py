"""What the Numba twins share."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from torch import Tensor

# Reordered sums let loops vectorise; NaN and infinity keep their meaning.
jit: Callable[[Callable[..., Any]], Any] = numba.njit(
    cache=True, nogil=True, fastmath={"reassoc", "contract", "arcp", "nsz"}, error_model="numpy"
)

# Casts inside compiled code, where they mix freely with Python's numbers.
float32: Any = numba.float32
int32: Any = numba.int32
uint32: Any = numba.uint32
uint64: Any = numba.uint64


def array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()
