"""Scalar loops that XLA compiles to native code on the CPU, and element access inside them.

Growing a tree on a CPU takes loops whose steps read and write single elements. XLA normally runs
the body of a loop as a list of small kernels, each dispatched by its runtime, at 80 ns or more per
iteration. A call tagged with the attribute `xla_cpu_small_call` instead becomes one LLVM function,
with all the loops inside it, at 3 ns per iteration. `compile_native` makes such a *native
function*, and its loops are *native loops*.

The attribute is not a stable interface. Three things make a native function slow or break it, and
`tests/kernels/test_programs.py` checks the compiled programs for each:

1. A sort, or a scatter or other operation on a whole buffer, inside the function.
2. Two operations in one loop body that each touch a large buffer, which XLA then runs concurrently.
3. A read that XLA fuses past a write to the same buffer. XLA then copies the buffer on every
   iteration, to preserve the old value.

`read_element` and `write_element` avoid the last two by making each access a separate call. XLA
does not fuse across that call, and LLVM inlines it later, so it costs nothing at run time. Kernels
therefore use them in place of `buffer[index]` and `buffer.at[index].set(value)`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import xla_metadata_call
from jax.typing import ArrayLike

from jaxcart.cache import native_check
from jaxcart.kernels.primitives.pytrees import PyTree, tree_zeros_like

# The index for a write that must have no effect, which spares the kernel a branch. The value lands
# in the buffer's last element, or is dropped, so no buffer may keep data in its last element.
DISCARD_INDEX = -1

_DISABLED_PASSES = (
    "small-while-loop-hoisting",  # would turn each inner loop into a large operation of its own
    "while-loop-invariant-code-motion",  # a tenth of the compilation time; LLVM does it anyway
    "cpu-parallel-task-assigner",  # would give a gather to a thread pool, which native code lacks
)
# For the jit around a native function. Level 2 runs as fast as the default, and compiles sooner.
COMPILER_OPTIONS = {
    "xla_disable_hlo_passes": ",".join(_DISABLED_PASSES),
    "xla_backend_optimization_level": 2,
}

_is_tracing_native = ContextVar("is_tracing_native", default=False)
_is_fusing_reads = ContextVar("is_fusing_reads", default=False)


def is_tracing_native() -> bool:
    """Return whether the function that is being traced is part of a native function."""
    return _is_tracing_native.get()


def prevent_fusion[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Wrap `function` in a separate call, which XLA fuses with no operation outside it."""
    return xla_metadata_call(function, inlineable="false")


def _trace_with_flag[**Parameters, Result](
    flag: ContextVar[bool], function: Callable[Parameters, Result]
) -> Callable[Parameters, Result]:
    """Return `prevent_fusion(function)`, with `flag` set while `function` is traced."""

    def trace_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        token = flag.set(True)
        try:
            return function(*args, **kwargs)
        finally:
            flag.reset(token)

    return prevent_fusion(trace_function)


def fuse_reads[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Wrap `function`, which writes no buffer, in one call that its `read_element` calls join."""
    return _trace_with_flag(_is_fusing_reads, function)


def compile_native[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Wrap `function` so that XLA compiles it, with all its loops, to a single native function."""
    # XLA may abort if the tagged call has an unused parameter. The inner call uses all of them.
    inner = _trace_with_flag(_is_tracing_native, function)
    tagged = xla_metadata_call(inner, xla_cpu_small_call="true", inlineable="false")
    return jax.named_scope(native_check.SCOPE_NAME)(tagged)


def vectorize_short_loops(value: Array) -> Array:
    """Return 0, by a scatter that makes LLVM vectorize the native function's short arrays.

    LLVM normally unrolls a loop over a few elements into scalar code. XLA turns unrolling off for
    a function that has a scatter, and such a loop then becomes single SIMD instructions. `value` is
    any int64 that is unknown at compile time. The caller must use the result.
    """
    if jax.__version_info__ < (0, 12):  # whose native functions cannot have a scatter
        return 0 * value
    counts = jnp.zeros(2, np.int64).at[(value >> jnp.arange(2)) & 1].add(1)
    return counts[0] >> 2


def fori_loop[Carry](
    start: ArrayLike,
    stop: ArrayLike,
    body_fun: Callable[[Array, Carry], Carry],
    carry: Carry,
    should_stop: Callable[[Carry], Array] | None = None,
) -> Carry:
    """Run `carry = body_fun(index, carry)` for each index in `[start, stop)`; return the carry.

    Unlike in `lax.fori_loop`, the index is always a strongly typed int64, a native loop is never
    unrolled, and the loop ends early once `should_stop(carry)` is true.
    """
    needs_while_loop = should_stop is not None or _is_tracing_native.get()
    if isinstance(start, int) and isinstance(stop, int) and not needs_while_loop:
        # XLA can see this loop's length, so an accelerator runs it without the host.
        return lax.fori_loop(np.int64(start), np.int64(stop), body_fun, carry)

    def should_continue(state: tuple[Array, Carry]) -> Array:
        index, carry = state
        return lax.lt(index, stop) & ~should_stop(carry) if should_stop else lax.lt(index, stop)

    def run_iteration(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        index, carry = state
        # -~i equals i + 1, and has no constant. XLA would put one in a buffer, hidden from LLVM.
        return lax.neg(lax.bitwise_not(index)), body_fun(index, carry)

    start, stop = (lax.convert_element_type(bound, np.int64) for bound in (start, stop))
    return lax.while_loop(should_continue, run_iteration, (start, carry))[1]


def run_if[Carry](condition: Array, body_fun: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Return `body_fun(carry)` if `condition` holds, and otherwise `carry`.

    A loop of zero or one iterations updates its buffers in place, while `lax.cond` copies them.
    """
    return fori_loop(0, condition.astype(np.int64), lambda _, carry: body_fun(carry), carry)


def depend_on(value: ArrayLike, *inputs: Array) -> Array:
    """Return the integer `value`, computed so that XLA must evaluate the 64-bit `inputs` first.

    XLA orders a write after a read of the same buffer only if it depends on that read, and
    otherwise copies the buffer. The terms that are added here are 0, which only LLVM detects. The
    result is broadcast to the shape of `inputs`.
    """
    zeros = [(lax.bitcast_convert_type(array, np.int64) & 1) >> 1 for array in inputs]
    return sum(zeros[1:], zeros[0] + value)


def fori_loop_prefetched[Carry, Item](
    start: Array,
    stop: Array,
    read_item: Callable[[Array, Carry], Item],
    body_fun: Callable[[Array, Item, Carry], Carry],
    carry: Carry,
    distance: int,
) -> Carry:
    """Run a `fori_loop` that reads each item `distance` iterations early; return the carry.

    Each iteration runs `carry = body_fun(index, item, carry)`, where `item` is the result of
    `read_item(index, carry)`. The items of `distance` indices past `stop` are read but not used.

    Use this when `body_fun` writes to an address that depends on `item`. A processor may delay all
    reads until it knows the addresses of earlier writes, and an iteration then takes 9 ns, not 2.
    """

    def prefetch_item(index: Array, queue: list[Item], carry: Carry = carry) -> list[Item]:
        return [*queue[1:], read_item(index, carry)]

    def run_iteration(index: Array, state: tuple[list[Item], Carry]) -> tuple[list[Item], Carry]:
        queue, carry = state
        carry = body_fun(index, queue[0], carry)
        return prefetch_item(index + distance, queue, carry), carry

    zero_item = tree_zeros_like(jax.eval_shape(read_item, start, carry))
    prefetch_stop = start + distance * (start < stop)
    queue = fori_loop(start, prefetch_stop, prefetch_item, [zero_item] * distance)
    return fori_loop(start, stop, run_iteration, (queue, carry))[1]


def mask_index(buffer: Array, index: ArrayLike) -> Array:
    """Return `index` as a uint64 that is cheap for XLA to keep within the bounds of `buffer`.

    XLA clamps every dynamic index, in six instructions. An unsigned index needs no lower clamp. If
    `len(buffer)` is a power of two, the index is also masked, so that it needs no upper one.
    """
    unsigned, size = lax.convert_element_type(index, np.uint64), len(buffer)
    return unsigned if size & (size - 1) else lax.bitwise_and(unsigned, np.uint64(size - 1))


def _slice_element(buffer: Array, index: ArrayLike) -> Array:
    """Return `buffer[index]`, with a signed integer widened to int64."""
    value = lax.dynamic_index_in_dim(buffer, index, 0, False, allow_negative_indices=False)
    return lax.convert_element_type(value, np.int64) if value.dtype.kind == "i" else value


def _slice_masked_element(buffer: Array, index: ArrayLike) -> Array:
    """Return `_slice_element` at `mask_index(buffer, index)`."""
    return _slice_element(buffer, mask_index(buffer, index))


_read_element_unfused = prevent_fusion(_slice_masked_element)


def read_element_inline(buffer: Array, index: ArrayLike) -> Array:
    """Return `buffer[index]` in its own dtype, without the separate call of `read_element`."""
    return lax.dynamic_index_in_dim(buffer, mask_index(buffer, index), 0, False)


def write_element_inline(buffer: Array, index: ArrayLike, value: ArrayLike) -> Array:
    """Return `buffer` with `value` at `index`, without the separate call of `write_element`.

    Use this only inside a `prevent_fusion` function whose reads of large buffers are inline too.
    """
    value, index = lax.convert_element_type(value, buffer.dtype), mask_index(buffer, index)
    return lax.dynamic_update_index_in_dim(buffer, value, index, 0, allow_negative_indices=False)


_write_element_unfused = prevent_fusion(write_element_inline)


class LaneIndex(NamedTuple):
    """The index `start + lane` under a `vmap` over `lane = 0, 1, ..., n_lanes - 1`.

    A batched index would make `read_element` a gather. This type states that the indices are
    consecutive, so that all lanes are read as one slice, with vector instructions.
    """

    start: Array
    lane: Array
    n_lanes: int
    is_fusible: bool = False  # only inside a `prevent_fusion` function that writes no large buffer

    def read_buffer(self, buffer: Array) -> Array:
        """Return `buffer[start + lane]`, with a signed integer widened to int64."""

        def read_all_lanes(buffer: Array, start: Array) -> Array:
            values = lax.dynamic_slice_in_dim(buffer, start.astype(np.uint64), self.n_lanes)
            return values.astype(np.int64) if values.dtype.kind == "i" else values

        read = read_all_lanes if self.is_fusible else prevent_fusion(read_all_lanes)
        return _select_lane(read(buffer, self.start), self.lane)


# `values[lane]`. Under the `vmap` over all lanes, the result is `values` itself, with no gather.
_select_lane = jax.custom_batching.custom_vmap(lambda values, lane: values[lane])
_select_lane.def_vmap(lambda n_lanes, is_batched, values, lane: (values, True))


def read_element[Tree](buffers: Tree, index: ArrayLike | LaneIndex) -> Tree:
    """Return element `index` of every array in the pytree `buffers`, along the first axis.

    Signed integers are widened to int64. An `index` out of bounds reads an arbitrary element.
    """
    if isinstance(index, LaneIndex):
        return jax.tree.map(index.read_buffer, buffers)
    read = _slice_element
    if _is_tracing_native.get():
        read = _slice_masked_element if _is_fusing_reads.get() else _read_element_unfused
    return jax.tree.map(lambda buffer: read(buffer, index), buffers)


def write_element[Tree](buffers: Tree, index: ArrayLike, values: PyTree) -> Tree:
    """Return the pytree `buffers` with element `index` of every array replaced.

    `values` has the structure of `buffers`, and is cast to their dtypes. Use this inside a native
    function, where it updates the buffers in place.
    """
    return jax.tree.map(
        lambda buffer, value: _write_element_unfused(buffer, index, value), buffers, values
    )
