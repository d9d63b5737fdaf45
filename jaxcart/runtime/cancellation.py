"""Stopping long computations when the user interrupts them.

Python runs signal handlers only on the main thread, and only between calls to compiled code. A
long computation therefore runs on a worker thread while the main thread waits for it. On an
interrupt, the main thread raises at once and sets a flag that the worker and its kernels poll.
"""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, wait

import numpy as np

from jaxcart.runtime.arrays import allocate_aligned_zeros
from jaxcart.runtime.threads import submit_task

FLAG_COUNT = 64
# A signal does not always end a wait that has no timeout. Importing polars, for example, installs
# a SIGINT handler with SA_RESTART, under which the operating system resumes the wait.
POLL_INTERVAL_SECONDS = 0.05


class CancellationToken:
    """A flag that Python code and running CPU kernels can both read.

    JAX passes `flags` to a CPU kernel without copying it, so the kernel sees later writes. All
    elements have the same value: a kernel reads a different one in each iteration, which stops the
    compiler from moving the read out of the loop.
    """

    def __init__(self) -> None:
        self.flags = allocate_aligned_zeros(FLAG_COUNT, np.int8)

    def cancel(self) -> None:
        """Set the flag. Kernels that poll it return early, with incomplete results."""
        self.flags[:] = 1

    def raise_if_cancelled(self) -> None:
        """Raise `CancelledError` if `cancel` has been called."""
        if self.flags[0]:
            raise CancelledError

    def run_interruptibly[Result](self, function: Callable[[], Result]) -> Result:
        """Return `function()`. If a signal handler raises meanwhile, cancel and raise at once."""
        if threading.current_thread() is not threading.main_thread():
            return function()
        try:
            future = submit_task(function)
            while not future.done():
                wait([future], POLL_INTERVAL_SECONDS)
        except BaseException:
            self.cancel()
            raise
        return future.result()
