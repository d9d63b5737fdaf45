"""A kernel call on the caller's tracers, as one JAX primitive.

The caller's program is batched, differentiated and lowered after the call has returned, under the
caller's settings. With x64 off, JAX's rules would then narrow a kernel's 64-bit values. Each rule
here only wraps the kernel in a transformation and binds the primitive again, so that the kernel is
always traced under jaxcart's settings.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec

from jaxcart.cache import arithmetic
from jaxcart.runtime.settings import find_settings, override_settings, use_kernel_settings

type _Function = Callable[..., Any]  # hashable, from arrays to a pytree of arrays
type _Mask = tuple[bool, ...]
type _MaybeZero = Array | ad.Zero
type _Options = tuple[tuple[str, object], ...]

is_inside_kernel = ContextVar("is_inside_kernel", default=False)  # True while one is traced

# Under `shard_map` a kernel sees one shard, and is traced as if nothing varied across devices.
_SHARD_SETTINGS = find_settings(check_vma=False)

_kernel_p = Primitive("jaxcart_kernel")
_kernel_p.multiple_results = True


@contextmanager
def enter_kernel() -> Iterator[None]:
    """Set `is_inside_kernel` for the duration of the context."""
    token = is_inside_kernel.set(True)
    try:
        yield
    finally:
        is_inside_kernel.reset(token)


def call_kernel(function: _Function, options: dict[str, object], operands: list[Array]) -> Any:
    """Return `function(*operands)` as one equation of the caller's trace.

    `options` are the compiler options to use where no `jit` encloses the call.
    """
    call = _KernelCall(function, jax.enable_x64.value, tuple(options.items()))
    types = list(map(jax.typeof, operands))
    with call.apply_settings():
        structure = _apply_inline.trace(function, *_make_invariant(types)).out_tree
    if axes := _get_varying_axes(types):
        operands = [
            lax.pcast(operand, tuple(axes - _get_varying_axes([array_type])), to="varying")
            for operand, array_type in zip(operands, types)
        ]
    return structure.unflatten(_kernel_p.bind(*operands, call=call))


def _get_varying_axes(types: Iterable[ShapedArray]) -> frozenset[Hashable]:
    """Return the `shard_map` axes along which any of `types` varies."""
    return frozenset().union(*(array_type.manual_axis_type.varying for array_type in types))


def _make_invariant(types: Iterable[ShapedArray]) -> tuple[ShapedArray, ...]:
    """Return `types` without their varying `shard_map` axes."""
    return tuple(array_type.update(manual_axis_type=ManualAxisType()) for array_type in types)


def _apply_function(function: _Function, *operands: Array) -> Any:
    """Return `function(*operands)`. Under `jit`, JAX caches its traces by `function`."""
    return function(*operands)


_apply_inline: Any = jax.jit(_apply_function, static_argnums=0, inline=True)


@cache
def _create_jit(options: _Options) -> Callable[..., Any]:
    """Return `_apply_function` jitted with the compiler `options`."""
    return jax.jit(_apply_function, static_argnums=0, compiler_options=dict(options))


def _apply_flat(function: _Function, *operands: Array) -> list[Array]:
    """Return the leaves of `function(*operands)`."""
    return jax.tree.leaves(_apply_inline(function, *operands))


@dataclass(frozen=True)
class _KernelCall:
    """The parameter of the primitive: a function, and the settings to trace and compile it with."""

    function: _Function
    x64: bool
    options: _Options

    @contextmanager
    def apply_settings(self) -> Iterator[None]:
        """Apply the settings under which `function` is traced and lowered."""
        with use_kernel_settings(self.x64), override_settings(_SHARD_SETTINGS), enter_kernel():
            yield

    def bind_function(self, function: _Function, *operands: _MaybeZero) -> list[Array]:
        """Bind the primitive to `function`, a transformation of `self.function`, on `operands`."""
        return _kernel_p.bind(*operands, call=replace(self, function=function))

    def __repr__(self) -> str:
        return repr(self.function)


def _merge_by_mask[A, B](mask: _Mask, selected: Sequence[A], others: Sequence[B]) -> list[A | B]:
    """Interleave `selected`, where `mask` is True, with `others`."""
    selected_items, other_items = iter(selected), iter(others)
    return [next(selected_items) if is_selected else next(other_items) for is_selected in mask]


def _exclude_by_mask[T](values: Sequence[T], mask: _Mask) -> list[T]:
    """Return the `values` where `mask` is False."""
    return [value for value, is_excluded in zip(values, mask) if not is_excluded]


def _restrict_function(
    function: _Function, input_mask: _Mask, fixed: Sequence[Array], output_mask: _Mask
) -> Callable[..., list[Array]]:
    """Return `function` as a map from the inputs in `input_mask` to the outputs in `output_mask`.

    Its other inputs take the values `fixed`.
    """

    def call_restricted(*inputs: Array) -> list[Array]:
        outputs = _apply_flat(function, *_merge_by_mask(input_mask, inputs, fixed))
        return list(compress(outputs, output_mask))

    return call_restricted


@dataclass(frozen=True)
class _BatchedFunction:
    """`function` mapped over `in_axes`."""

    function: _Function
    in_axes: tuple[int | None, ...]

    def __call__(self, *operands: Array) -> list[Array]:
        return jax.vmap(partial(_apply_flat, self.function), self.in_axes)(*operands)


@dataclass(frozen=True)
class _TangentFunction:
    """The forward derivative of `function`.

    It maps all primals, then the tangents in `input_mask`, to the tangents in `output_mask`.
    """

    function: _Function
    input_mask: _Mask
    output_mask: _Mask

    def __call__(self, *operands: Array) -> list[Array]:
        primals, tangents = operands[: len(self.input_mask)], operands[len(self.input_mask) :]
        fixed = _exclude_by_mask(primals, self.input_mask)
        function = _restrict_function(self.function, self.input_mask, fixed, self.output_mask)
        return jax.jvp(function, tuple(compress(primals, self.input_mask)), tangents)[1]


@dataclass(frozen=True)
class _TransposedFunction:
    """The transpose of `function`, which is linear in the inputs in `input_mask`.

    It maps the other inputs, then the cotangents in `output_mask`, to those in `input_mask`.
    """

    function: _Function
    input_mask: _Mask
    output_mask: _Mask
    input_types: tuple[ShapedArray, ...]  # of those in `input_mask`

    def __call__(self, *operands: Array) -> tuple[Array, ...]:
        n_fixed = self.input_mask.count(False)
        function = _restrict_function(
            self.function, self.input_mask, operands[:n_fixed], self.output_mask
        )
        return jax.linear_transpose(function, *self.input_types)(list(operands[n_fixed:]))


@_kernel_p.def_impl
def _execute_kernel(*operands: Array, call: _KernelCall) -> list[Array]:
    """Compile and run `call` on concrete `operands` (the eager rule)."""
    with call.apply_settings():
        return jax.tree.leaves(_create_jit(call.options)(call.function, *operands))


@_kernel_p.def_abstract_eval
def _infer_types(*types: ShapedArray, call: _KernelCall) -> list[ShapedArray]:
    """Return the result types of `call` for operands of `types` (the abstract evaluation rule)."""
    with call.apply_settings():
        results = _apply_inline.trace(call.function, *_make_invariant(types)).jaxpr.out_avals
    if not (axes := _get_varying_axes(types)):
        return results
    replicated = NamedSharding(types[0].sharding.mesh, PartitionSpec())
    return [
        result.update(
            sharding=replicated if result.sharding.mesh.empty else result.sharding,
            manual_axis_type=ManualAxisType(varying=axes),
        )
        for result in results
    ]


def _batch_kernel(
    operands: Sequence[Array], in_axes: Sequence[int | None], *, call: _KernelCall
) -> tuple[list[Array], list[int]]:
    """Return the results of `call` mapped over `in_axes`, and their batch axes (the vmap rule)."""
    results = call.bind_function(_BatchedFunction(call.function, tuple(in_axes)), *operands)
    return results, [0] * len(results)


def _differentiate_kernel(
    primals: Sequence[Array], tangents: Sequence[_MaybeZero], *, call: _KernelCall
) -> tuple[list[Array], list[_MaybeZero]]:
    """Return the results and their tangents (the JVP rule).

    They are separate equations, so that reverse mode can transpose the second.
    """
    results = call.bind_function(call.function, *primals)
    input_mask = tuple(type(tangent) is not ad.Zero for tangent in tangents)
    output_mask = tuple(jnp.issubdtype(result.dtype, np.floating) for result in results)
    zeros: list[_MaybeZero] = [
        ad.Zero(jax.typeof(r).to_tangent_aval()) for r in _exclude_by_mask(results, output_mask)
    ]
    if not any(output_mask):
        return results, zeros
    function = _TangentFunction(call.function, input_mask, output_mask)
    nonzeros = call.bind_function(function, *primals, *compress(tangents, input_mask))
    return results, _merge_by_mask(output_mask, nonzeros, zeros)


def _transpose_kernel(
    cotangents: Sequence[_MaybeZero], *operands: Any, call: _KernelCall
) -> list[Array | None]:
    """Return the cotangent of each linear operand, and None for the others (the transpose rule)."""
    input_mask = tuple(map(ad.is_undefined_primal, operands))
    output_mask = tuple(type(cotangent) is not ad.Zero for cotangent in cotangents)
    if not any(output_mask):
        return [None] * len(operands)
    input_types = _make_invariant(operand.aval for operand in compress(operands, input_mask))
    function = _TransposedFunction(call.function, input_mask, output_mask, input_types)
    fixed = _exclude_by_mask(operands, input_mask)
    results = call.bind_function(function, *fixed, *compress(cotangents, output_mask))
    return _merge_by_mask(input_mask, results, [None] * len(fixed))


def _lower_kernel(
    context: mlir.LoweringRuleContext, *operands: Any, call: _KernelCall, is_cpu: bool = False
) -> Any:
    """Lower `call` into the caller's program, with the checks for fast math if `is_cpu`."""

    def apply_kernel(*operands: Array) -> list[Array]:
        results = _apply_flat(call.function, *operands)
        return arithmetic.invalidate_if_fast_math(results) if is_cpu else results

    if is_cpu:
        arithmetic.check_fast_math_flag()
    context = context.replace(
        avals_in=_make_invariant(cast(Sequence[ShapedArray], context.avals_in))
    )
    with call.apply_settings():
        if context.dim_var_values:
            context = _convert_dimension_variables(context, call.x64)
        return mlir.lower_fun(apply_kernel)(context, *operands)


def _convert_dimension_variables(
    context: mlir.LoweringRuleContext, x64: bool
) -> mlir.LoweringRuleContext:
    """Return `context` with the symbolic sizes of `jax.export` in the integer type of `x64`.

    JAX passes them to every function that it emits, in the default integer type of the moment. The
    functions that it emitted for the caller may therefore not be reused.
    """
    size_type = ir.RankedTensorType.get([], ir.IntegerType.get_signless(64 if x64 else 32))
    return context.replace(
        module_context=context.module_context.replace(
            lowering_cache={}, cached_primitive_lowerings={}
        ),
        dim_var_values=[stablehlo.convert(size_type, size) for size in context.dim_var_values],
    )


batching.primitive_batchers[_kernel_p] = _batch_kernel
ad.primitive_jvps[_kernel_p] = _differentiate_kernel
ad.primitive_transposes[_kernel_p] = _transpose_kernel
mlir.register_lowering(_kernel_p, _lower_kernel)
mlir.register_lowering(_kernel_p, partial(_lower_kernel, is_cpu=True), platform="cpu")
