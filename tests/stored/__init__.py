"""Functions for which `configs_v1.json` holds what Roller 0.1.0 emitted, on several GPUs."""

import functools

from programs import paged_gather, script

from roller import ops

SOURCES = [
    "matmul:m=67,n=45,k=131",
    "matmul:m=rows,n=64,k=96,dtype=float32",
    "quantized_linear:m=3,n=70,k=320,format=q3f16_1",
    "conv2d:n=1,h=9,w=9,c_in=8,c_out=16",
    "reduce:shape=3x2053,op=argmax",
    "softmax:shape=7x1003",
    "transpose:shape=131x67",
]
SCAN = """
def f(x: T.Buffer((40, 9), "float32"), y: T.Buffer((40, 9), "float32")):
    for i in range(40):
        first: T.let[T.float32] = x[i, 0]
        for k in range(1, 9):
            with T.sblock("scan"):
                vi, vk = T.axis.spatial(40, i), T.axis.reduce((1, 9), k)
                with T.init():
                    y[vi, 0] = first
                y[vi, vk] = y[vi, vk - 1] + x[vi, vk]
"""


@functools.cache
def functions():
    found = {source: ops.parse(source) for source in SOURCES}
    return found | {"scan": script(SCAN), "paged gather": paged_gather("n")}
