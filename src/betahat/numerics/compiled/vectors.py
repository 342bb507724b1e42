"""Vector registers for Numba, in portable LLVM.

LLVM lowers these to AVX-512, AVX2 or pairs of NEON registers. An index counts elements from the
start of a contiguous array, whatever its shape, or from a pointer.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_features = config.CPU_FEATURES
if _features is None:
    _features = binding.get_host_cpu_features().flatten()
LANES = 8 if "+avx512f" in _features else 4

_INT = ir.IntType(32)
_REGISTER = ir.VectorType(ir.DoubleType(), LANES)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"betahat_vector{LANES}")


_vector = _Vector()


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _REGISTER)


def _element(context: Any, builder: Any, kind: Any, holder: Any, index: Any) -> Any:
    if isinstance(kind, types.Array):
        holder = context.make_array(kind)(context, builder, holder).data
    return builder.gep(holder, [index])


def _load(builder: Any, place: Any, register: Any) -> Any:
    return builder.load(builder.bitcast(place, register.as_pointer()), align=1)


def _store(builder: Any, place: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(place, value.type.as_pointer()), align=1)


def _shuffle(builder: Any, left: Any, right: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INT, len(order)), order))


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(_REGISTER, None), value, _INT(0))
    return _shuffle(builder, first, first, [0] * LANES)


def _call(builder: Any, name: str, result: Any, arguments: Any) -> Any:
    shape = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, shape, name), arguments)


@intrinsic
def pointer(typing: Any, address: Any, element: Any) -> Any:
    """An address as a pointer to elements of a NumPy type."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(element.instance_type)(types.int64, element), emit


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    return _vector(types.float64), lambda _, builder, __, values: _splat(builder, values[0])


@intrinsic
def load(typing: Any, holder: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _load(builder, _element(context, builder, holder, *arguments), _REGISTER)

    return _vector(holder, types.int64), emit


@intrinsic
def store(typing: Any, holder: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _store(builder, _element(context, builder, holder, *arguments[:2]), arguments[2])

    return types.void(holder, types.int64, _vector), emit


@intrinsic
def fma(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend` with one rounding, on vectors or on floats."""
    kind, suffix = (_vector, f"v{LANES}f64") if left == _vector else (types.float64, "f64")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.fma.{suffix}", arguments[0].type, arguments)

    return kind(kind, kind, kind), emit


@intrinsic
def power_of_two(typing: Any, marked: Any) -> Any:
    """2 to the integer that is in the lowest bits of a float."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(64))
        exponent = builder.shl(builder.add(bits, bits.type(1023)), bits.type(52))
        return builder.bitcast(exponent, ir.DoubleType())

    return types.float64(types.float64), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Ask for a line to be brought to the second-level cache. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [line, _INT(0), _INT(2), _INT(1)])

    return types.void(types.int64), emit


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    a, b, c, d = rows
    even, odd = [0, 4, 2, 6], [1, 5, 3, 7]
    top = [_shuffle(builder, a, b, order) for order in (even, odd)]
    bottom = [_shuffle(builder, c, d, order) for order in (even, odd)]
    halves = ([0, 1, 4, 5], [2, 3, 6, 7])
    return [_shuffle(builder, top[i], bottom[i], half) for half in halves for i in (0, 1)]


@intrinsic
def add_totals(typing: Any, holder: Any, index: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Add the sum of each of four vectors' lanes to four neighbouring elements."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        quads = list(arguments[2:])
        if LANES == 8:
            quads = [
                builder.fadd(
                    _shuffle(builder, v, v, [0, 1, 2, 3]), _shuffle(builder, v, v, [4, 5, 6, 7])
                )
                for v in quads
            ]
        w, x, y, z = _transposed(builder, quads)
        totals = builder.fadd(builder.fadd(w, x), builder.fadd(y, z))
        place = _element(context, builder, holder, *arguments[:2])
        _store(builder, place, builder.fadd(_load(builder, place, totals.type), totals))

    return types.void(holder, types.int64, _vector, _vector, _vector, _vector), emit


@intrinsic
def transpose_square(
    typing: Any, source: Any, start: Any, step: Any, shift: Any, column: Any, target: Any, at: Any
) -> Any:
    """Copy four rows of four floats, less `shift[column:]`, to four columns of `target`.

    The rows are `step` elements apart. `target` is a matrix with one row for each column.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows_at, first, stride, shifts, first_shift, matrix, first_target = arguments
        quad = ir.VectorType(ir.DoubleType(), 4)
        stored = ir.VectorType(context.get_value_type(source.dtype), 4)
        pitch = builder.extract_value(context.make_array(target)(context, builder, matrix).shape, 1)

        def nth(base: Any, distance: Any, count: int) -> Any:
            return builder.add(base, builder.mul(distance, distance.type(count)))

        centre = _load(builder, _element(context, builder, shift, shifts, first_shift), quad)
        rows = []
        for i in range(4):
            place = _element(context, builder, source, rows_at, nth(first, stride, i))
            row = _load(builder, place, stored)
            rows.append(builder.fsub(row if stored == quad else builder.fpext(row, quad), centre))
        for i, values in enumerate(_transposed(builder, rows)):
            place = _element(context, builder, target, matrix, nth(first_target, pitch, i))
            _store(builder, place, values)

    index = types.int64
    return types.void(source, index, index, shift, index, target, index), emit


def _lanewise(operation: str) -> Callable[..., Any]:
    def typed(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, operation)(*arguments)

        return _vector(_vector, _vector), emit

    return intrinsic(typed)


add, subtract, multiply = _lanewise("fadd"), _lanewise("fsub"), _lanewise("fmul")


divide = _lanewise("fdiv")
