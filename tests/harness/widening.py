"""What the reference computes in float32, because TVM's LLVM back end gets it wrong or lacks it.

That back end reads an e4m3 zero as 2^-7, so 8-bit floats are kept in float32 and rounded
explicitly wherever the function casts to one. It also lacks the C
library's functions in float16, and aborts on a constant that wraps in a cast.
"""

import re

import ml_dtypes
import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from .lowering import op_name

SHORT_INTEGERS = ("int8", "uint8", "int16", "uint16")
EXPONENT_BITS = 0x7F800000
C_LIBRARY = re.compile(r"tirx\.(erf|log1p|a?(sin|cos|tan)h?|atan2|hypot|copysign)")


def _is_float8(dtype) -> bool:
    return str(dtype).startswith("float8")


def _rounded(value, dtype: str):
    """To nearest even, and saturating, as CUDA converts."""
    info = ml_dtypes.finfo(dtype)
    largest, smallest, eps = (
        tirx.const(float(x), "float32") for x in (info.max, info.tiny, info.eps)
    )
    value = value.astype("float32")
    clamped = tirx.max(tirx.min(value, largest), -largest)
    bits = tirx.reinterpret("uint32", clamped) & tirx.const(EXPONENT_BITS, "uint32")
    step = tirx.max(tirx.reinterpret("float32", bits), smallest) * eps
    return tirx.Select(tirx.isnan(value), value, tirx.nearbyint(clamped / step) * step)


def widen_function(func):
    def cast(expr):
        dtype = str(expr.ty.dtype)
        if dtype in SHORT_INTEGERS and str(expr.value.ty.dtype) in ("int32", "int64"):
            least, mask = (int(n) for n in (np.iinfo(dtype).min, 2 ** np.iinfo(dtype).bits - 1))
            return (((expr.value & mask) ^ -least) + least).astype(dtype)
        return _rounded(expr.value, dtype) if _is_float8(dtype) else expr

    def call(expr):
        if C_LIBRARY.fullmatch(op_name(expr)) and expr.ty.dtype == "float16":
            arguments = [argument.astype("float32") for argument in expr.args]
            return tirx.call_intrin("float32", op_name(expr), *arguments).astype("float16")
        return expr

    def retype(ty):
        return tvm.ir.PrimType("float32") if _is_float8(ty.dtype) else ty

    func = tvm_ffi.structural_map(func, [(tirx.Cast, cast), (tvm.ir.Call, call)])
    return tvm_ffi.structural_map(func, (tvm.ir.PrimType, retype))


def widen_array(array: np.ndarray) -> np.ndarray:
    return array.astype("float32") if _is_float8(array.dtype) else array
