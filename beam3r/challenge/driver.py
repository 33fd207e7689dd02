"""Running the image's CUDA 13 on a host whose driver is older, which the platform does not let us choose."""

import ctypes
import os
import sys

NEEDED_CUDA = 13_000  # as the driver counts: 1000 x major + 10 x minor


def restart_if_too_old() -> None:
    """Start this program again on NVIDIA's forward-compatible driver library, if the host's own is too old.

    BEAM3R_CUDA_COMPAT names its folder. It must not stand in for a recent one, as it fails on a driver newer than it.
    """
    folder = os.environ.pop("BEAM3R_CUDA_COMPAT", None)  # so it restarts only once
    if not folder or not 0 < (version := _driver_cuda()) < NEEDED_CUDA:
        return
    print(f"The driver has CUDA {version // 1000}.{version % 1000 // 10}; using the libraries in {folder}", flush=True)
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
    os.execv(sys.executable, sys.orig_argv)  # the loader reads that variable only as a program starts


def _driver_cuda() -> int:
    """0 without a driver."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value
