"""A numba type for a short vector of doubles, so that compiled code stays in SIMD registers.

Loops written with it read like scalar code, compile quickly, and do not depend on what the
auto-vectoriser manages to prove. LLVM splits a vector to fit whatever the processor has.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from npreg.common import Floats
from npreg.engine import plain_lanes
from npreg.engine.disk_cache import cache_on_disk

_FUSE = ["contract"]
# numba's type hints know neither every option nor its settings.
_njit: Any = numba.njit
_INTERPRETED = bool(numba.config.DISABLE_JIT)  # type: ignore[attr-defined]


inlined = _njit(
    error_model="numpy",
    fastmath=set(_FUSE),
    forceinline=True,
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    _nrt=False,
)
"""For a compiled function's helpers, which allocate nothing and so need count no references."""


def compiled(function: Callable[..., Any]) -> Any:
    """Compile without the GIL, and cache on disk wherever numba may write."""
    if _INTERPRETED:
        return plain_lanes.interpreted(function)
    jitted = _njit(nogil=True, error_model="numpy", fastmath=set(_FUSE))(function)
    cache_on_disk(jitted)
    return jitted


def _operation(plain: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Define a numba intrinsic, for which `plain` stands in when nothing is compiled."""
    return lambda definition: plain if _INTERPRETED else intrinsic(definition)


@compiled
def aligned_zeros(first: int, second: int, width: int) -> Floats:
    """Zeroed vectors on cache-line boundaries, so that no load straddles two lines."""
    size = first * second * width
    raw = np.zeros(size + 8)
    start = (-np.int64(raw.ctypes.data) % 64) // 8
    return raw[start : start + size].reshape(first, second, width)


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector({width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.DoubleType(), vector.width))


def _repeat(builder: Any, scalar: Any, width: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, width), ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), width)(None))


def _widen(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """The arguments as vectors, with scalars repeated in every lane."""
    width = signature.return_type.width
    return [
        value
        if isinstance(kind, Vector)
        else _repeat(builder, context.cast(builder, value, kind, types.float64), width)
        for value, kind in zip(arguments, signature.args, strict=True)
    ]


def _first_vector(*kinds: Any) -> Vector | None:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda context: lambda left, right: _first_vector(left, right))

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = _widen(context, builder, signature, arguments)
        return getattr(builder, instruction)(*operands, flags=_FUSE)

    for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *operands)(lower)


for _name, _instruction in dict(add="fadd", sub="fsub", mul="fmul", truediv="fdiv").items():  # noqa: C408
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, "i" + _name), _instruction)


def _lanewise(emit: Callable[..., Any], *kinds: Any) -> tuple[Any, Any]:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *_widen(context, builder, signature, arguments))

    return _first_vector(*kinds)(*kinds), lower  # type: ignore[misc]


def _llvm(builder: Any, name: str, vector: Any) -> Any:
    kind = ir.FunctionType(vector.type, [vector.type])
    name = f"llvm.{name}.v{vector.type.count}f64"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [vector])


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@_operation(plain_lanes.maximum)
def maximum(_: Any, left: Any, right: Any) -> Any:
    return _lanewise(_larger, left, right)


@_operation(plain_lanes.if_less)
def if_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where left < right, `otherwise` in the rest."""

    def emit(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)

    return _lanewise(emit, left, right, then, otherwise)


@_operation(np.abs)
def absolute(_: Any, vector: Any) -> Any:
    return _lanewise(lambda builder, value: _llvm(builder, "fabs", value), vector)


@_operation(np.rint)
def rounded(_: Any, vector: Any) -> Any:
    return _lanewise(lambda builder, value: _llvm(builder, "rint", value), vector)


@_operation(plain_lanes.power_of_two)
def power_of_two(_: Any, whole: Any) -> Any:
    """2^whole for whole numbers from −1022 to 1023, by writing the exponent bits."""

    def emit(builder: Any, value: Any) -> Any:
        width = value.type.count
        biased = builder.fadd(value, _repeat(builder, ir.DoubleType()(2.0**52 + 1023), width))
        bits = builder.bitcast(biased, ir.VectorType(ir.IntType(64), width))
        shifted = builder.shl(bits, _repeat(builder, ir.IntType(64)(52), width))
        return builder.bitcast(shifted, value.type)

    return _lanewise(emit, whole)


def _fold(combine: Callable[..., Any], vector: Vector) -> tuple[Any, Any]:
    """Reduce by halves, in an order that is the same on every processor."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = arguments[0]
        while (half := value.type.count // 2) >= 1:
            lanes = ir.VectorType(ir.IntType(32), half)
            picks = [lanes(list(range(start, start + half))) for start in (0, half)]
            value = combine(builder, *(builder.shuffle_vector(value, value, p) for p in picks))
        return builder.extract_element(value, ir.IntType(32)(0))

    return types.float64(vector), lower


@_operation(plain_lanes.total)
def total(_: Any, vector: Any) -> Any:
    return _fold(ir.IRBuilder.fadd, vector)


@_operation(plain_lanes.largest)
def largest(_: Any, vector: Any) -> Any:
    return _fold(_larger, vector)


def _address(context: Any, builder: Any, kinds: Any, arguments: Any, vector: Vector) -> Any:
    """Where array[index] starts; an index with too few entries is padded with zeros."""
    array = context.make_array(kinds[0])(context, builder, arguments[0])
    is_tuple = isinstance(kinds[1], types.BaseTuple)
    index = list(cgutils.unpack_tuple(builder, arguments[1])) if is_tuple else [arguments[1]]
    index += [context.get_constant(types.intp, 0)] * (kinds[0].ndim - len(index))
    start = cgutils.get_item_pointer(context, builder, kinds[0], array, index)
    return builder.bitcast(start, context.get_value_type(vector).as_pointer())


def vectors_of(width: int) -> tuple[Any, Any]:
    """`load(array, index)` and `fill(scalar)` for vectors of one width. Nothing checks bounds."""
    vector = Vector(width)

    @_operation(partial(plain_lanes.load, width))
    def load(_: Any, array: Any, index: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            start = _address(context, builder, signature.args, arguments, vector)
            return builder.load(start, align=8)

        return vector(array, index), lower

    @_operation(partial(plain_lanes.fill, width))
    def fill(_: Any, scalar: Any) -> Any:
        return vector(scalar), lambda *arguments: _widen(*arguments)[0]

    return load, fill


@_operation(plain_lanes.prefetch)
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start fetching array[index] into the cache; harmless at any address."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = _address(context, builder, signature.args, arguments, Vector(1))
        start, word = builder.bitcast(start, cgutils.voidptr_t), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [start.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [start, word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.none(array, index), lower


@_operation(plain_lanes.store)
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = _address(context, builder, signature.args, arguments, vector)
        builder.store(arguments[2], start, align=8)
        return context.get_dummy_value()

    return types.none(array, index, vector), lower
