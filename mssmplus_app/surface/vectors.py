"""Short float32 vectors for numba's loops, which add, subtract, multiply and divide as numbers do.

numba's own vectorisation keeps a running sum of rows in memory. These stay in the processor's registers, whatever
width it has, which is several times faster. Arrays must be C-contiguous float32, and no bound is checked.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable


def aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """A float32 array that begins on a cache line, so that no load of 16 lanes needs two."""
    memory = np.zeros(math.prod(shape) + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)


class Lanes(types.Type):
    def __init__(self, width: int) -> None:
        self.vector = ir.VectorType(ir.FloatType(), width)
        super().__init__(f"Lanes{width}")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.vector)


def _zeros(_: Any, width: Any) -> Any:
    """``zeros(width)``, for a constant width."""
    lanes = Lanes(width.literal_value)
    return lanes(width), lambda *_: lanes.vector(None)


def _load(_: Any, array: Any, start: Any, width: Any) -> Any:
    """``load(array, start, width)`` is ``array.flat[start : start + width]``, for a constant width."""
    lanes = Lanes(width.literal_value)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, array, lanes, *arguments[:2]), align=4, typ=lanes.vector)

    return lanes(array, types.intp, width), generate


def _store(_: Any, array: Any, start: Any, lanes: Lanes) -> Any:
    """``store(array, start, lanes)`` writes where ``load`` reads."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, array, lanes, *arguments[:2]), align=4)

    return types.void(array, types.intp, lanes), generate


def _address(context: Any, builder: Any, kind: Any, lanes: Lanes, array: Any, start: Any) -> Any:
    if (kind.dtype, kind.layout) != (types.float32, "C"):
        raise TypeError(f"Lanes need a C-contiguous float32 array, not {kind}")
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [start])
    return builder.bitcast(first, lanes.vector.as_pointer())


def _define(function: Callable, instruction: str) -> None:
    """Lanes on the left; lanes or one number on the right."""

    @type_callable(function)
    def result(_: Any) -> Callable:
        return lambda left, right: left if isinstance(left, Lanes) else None

    @lower_builtin(function, Lanes, Lanes)
    @lower_builtin(function, Lanes, types.Number)
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (left, right), (lanes, kind) = arguments, signature.args
        if kind != lanes:
            first = builder.insert_element(left, context.cast(builder, right, kind, types.float32), ir.IntType(32)(0))
            right = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes.vector.count)(None))
        return getattr(builder, instruction)(left, right, flags=["contract"])


for _function, _instruction in (
    (operator.add, "fadd"),
    (operator.iadd, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    _define(_function, _instruction)

zeros: Any = intrinsic(prefer_literal=True)(_zeros)
load: Any = intrinsic(prefer_literal=True)(_load)
store: Any = intrinsic(_store)
