"""Run a script with its Triton kernels in the interpreter: python interpret.py SCRIPT [ARGUMENT...]"""

import os
import runpy
import sys

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported

import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

binary_op = InterpreterBuilder.binary_op


def with_boolean_comparisons(*arguments):
    """The interpreter gives a comparison its operands' type, and since 3.9 refuses a mask that is made from one."""
    result = binary_op(*arguments)
    if result.data.dtype == bool:
        result.dtype = tl.int1
    return result


InterpreterBuilder.binary_op = with_boolean_comparisons
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
