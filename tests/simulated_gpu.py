"""Runs GPU kernels on Triton's interpreter, with NumPy in place of `ptx`.

Triton must have been imported with TRITON_INTERPRET=1.
"""

import ctypes
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from longlag.engine import fused, kernels
from longlag.engine.gpu import kernel, launcher, ptx

program = SimpleNamespace()
KINDS = {np.dtype("float32"): tl.float32, np.dtype("int32"): tl.int32}


def tensor(array):
    kind = KINDS[array.dtype]
    return tl.tensor(interpreter.TensorHandle(array, kind), tl.block_type(kind, list(array.shape)))


def on_arrays(function):
    def array(value):
        if isinstance(value, tuple):
            return [array(item) for item in value]
        return value.handle.data if isinstance(value, tl.tensor) else value

    def call(*arguments):
        result = function(*map(array, arguments))
        return (
            tuple(map(tensor, result)) if isinstance(result, list) else result is not None and tensor(result)
        )

    return call


def shared_memory(size):
    program.shared = np.full(size // 4, np.nan, np.float32)
    return np.zeros(1, np.int32)


def put(address, offset, x, mask):
    program.shared[(address + offset)[mask] // 4] = x[mask]


def put4(address, offset, x, mask):
    assert not ((address + offset) % 16).any()
    for index in range(4):
        put(address, offset + 4 * index, x[index], mask)


def get(address, offset):
    return program.shared[(address + offset) // 4]


def get4(address, offset):
    assert not ((address + offset) % 16).any()
    return [get(address, offset + 4 * index) for index in range(4)]


def quads(addresses):
    assert not (addresses % 16).any()
    return np.frombuffer(b"".join(ctypes.string_at(int(at), 16) for at in addresses), np.int32).reshape(-1, 4)


def load4(place, offset, mask):
    mask, values = np.broadcast_to(mask, place.shape), np.zeros((4, len(place)), np.float32)
    values[:, mask] = quads(place[mask] + offset).view(np.float32).T
    return list(values)


def shuffle(x, distance):
    assert np.max(distance) < 32
    return x[np.arange(len(x)) ^ distance]


def mma(a, b0, b1, c):
    """The fragments of mma.m16n8k8 in NVIDIA's PTX manual, as `[warp, group, thread in group]`."""
    a0, a1, a2, a3, b0, b1 = (
        (x.view(np.int32) & -0x2000).view(np.float32).reshape(-1, 8, 4) for x in (*a, b0, b1)
    )
    d = np.block([[a0, a2], [a1, a3]]) @ np.block([b0, b1]).transpose(0, 2, 1)
    parts = d[:, :8, ::2], d[:, :8, 1::2], d[:, 8:, ::2], d[:, 8:, 1::2]
    return [part.ravel() + before for part, before in zip(parts, c, strict=True)]


def tf32(x):
    return np.where(np.isnan(x), np.int32(0x7FFFE000), x.view(np.int32) + 0x1000 & -0x2000)


def prefetch(place, mask):
    pass


def exp2(x):
    return np.exp2(x)


def reciprocal(x):
    return 1 / x


class Compiled:
    def __init__(self, function, *_):
        self.function = function

    def __getitem__(self, grid):
        def launch(*numbers):
            kinds = [
                tl.str_to_ty(launcher.KINDS.get(name, "*fp32"), None) for name in self.function.arg_names
            ]
            arguments = [
                tl.tensor(
                    interpreter.TensorHandle(np.array([n], interpreter._get_np_dtype(kind)), kind), kind
                )
                for n, kind in zip(numbers, kinds, strict=True)
            ]
            interpreter.interpreter_builder.set_grid_dim(*grid)
            for index in np.ndindex(grid):
                interpreter.interpreter_builder.set_grid_idx(*index)
                with np.errstate(all="ignore"):
                    self.function.rewrite()(*arguments)

        return launch


def install(layout):
    """From now on CPU tensors take the GPU's back end, in this layout."""
    instructions = shared_memory, put, put4, get, get4, load4, shuffle, mma, tf32, prefetch
    for function in (*instructions, exp2, reciprocal):
        setattr(ptx, function.__name__, on_arrays(function))
    # The interpreter would do this again at every call, which is slow.
    interpreter._patch_lang(tensor)
    interpreter._patch_lang(tl.max.fn)
    interpreter._patch_lang = lambda _: None
    launcher.compiled, kernel.layouts = Compiled, lambda *_: [layout]
    precision = getattr(layout, "precision", "ieee")
    fused._records.clear()
    kernels._kernels.clear()
    kernels._build = lambda traced, _: kernel.GpuKernel(traced, torch.device("cpu"), precision, 132)
    fused.verify = lambda *_: None  # the tests make the same comparison, and the interpreter is slow
