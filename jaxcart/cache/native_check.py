"""A warning for when XLA does not compile the CPU kernels' loops to native code.

The kernels request that with an XLA attribute which is not a stable interface. If XLA ignores it,
each loop iteration is dispatched as a list of small kernels, which is correct but slow.
"""

import re
import threading
import warnings

import jax

SCOPE_NAME = "jaxcart_native_loops"  # the `jax.named_scope` of the operations in `compile_native`

# The symbol of a call compiled to one function. Otherwise only its operations have symbols.
_NATIVE_SYMBOL = re.compile(rb"call[\w.]*_kernel")
_warning_lock = threading.Lock()  # acquired by the first warning, and never released


def warn_unless_native(serialized_program: bytes) -> None:
    """Warn, once per process, if `serialized_program` requests native loops but contains none."""
    requests_native = SCOPE_NAME.encode() in serialized_program
    is_slow = requests_native and not _NATIVE_SYMBOL.search(serialized_program)
    if is_slow and _warning_lock.acquire(blocking=False):
        warnings.warn(
            f"JAX {jax.__version__} did not compile jaxcart's loops to native code. Results are "
            "correct, but work on the CPU is tens of times slower. Unset XLA_FLAGS if it is set, "
            "or upgrade jaxcart, or reinstall the version of JAX that was installed with it.",
            RuntimeWarning,
            stacklevel=2,
        )
