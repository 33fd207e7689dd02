"""What the Numba twins share."""

import numba
import numpy as np
from torch import Tensor

# Reordered sums let loops vectorise; NaN and infinity keep their meaning.
jit = numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract", "arcp", "nsz"}, error_model="numpy")


def array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()
