import queue
import signal
import threading
from concurrent.futures import CancelledError
from operator import itemgetter

import jax
import numpy as np
import pytest

from jaxcart import DecisionTreeRegressor, fit_trees
from jaxcart.functional import eager
from jaxcart.kernels.primitives.loops import (
    COMPILER_OPTIONS,
    compile_native,
    fori_loop,
    read_element,
)
from jaxcart.runtime.cancellation import CancellationToken
from jaxcart.runtime.settings import use_kernel_settings

MAX_ITERATIONS = 10**11  # tens of seconds or more, and reached only if the test fails


@pytest.fixture
def interrupt_signal():
    """Return a signal that raises `KeyboardInterrupt`, and does not interrupt system calls.

    SIGINT behaves like that once polars is imported. SIGINT itself is unsuitable here: its handler
    depends on the imported modules, and a process that a shell starts in the background ignores it.
    """
    if not hasattr(signal, "siginterrupt"):
        pytest.skip("needs POSIX signals")
    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    signal.siginterrupt(signal.SIGUSR1, False)
    yield signal.SIGUSR1
    signal.signal(signal.SIGUSR1, previous_handler)


def count_iterations_until_cancelled(flags, stop):
    def read_flag(index, _):
        return index + 1, read_element(flags, index) != 0

    return fori_loop(0, stop, read_flag, (0 * stop, stop < 0), should_stop=itemgetter(1))[0]


def run_until_interrupted(kernel, interrupt_signal, delay):
    """Run `kernel`, send `interrupt_signal` after `delay` seconds, and return its result."""
    token, results = CancellationToken(), queue.SimpleQueue()

    def run_kernel():
        main_thread = threading.main_thread().ident
        threading.Timer(delay, signal.pthread_kill, [main_thread, interrupt_signal]).start()
        results.put(int(kernel(token.flags, np.int64(MAX_ITERATIONS))))

    with pytest.raises(KeyboardInterrupt):
        token.run_interruptibly(run_kernel)
    return results.get(timeout=120)


def test_interrupt_stops_running_kernel(interrupt_signal):
    with use_kernel_settings(), jax.default_device("cpu"):
        function = jax.jit(compile_native(count_iterations_until_cancelled))
        kernel = function.lower(CancellationToken().flags, np.int64(0)).compile(COMPILER_OPTIONS)
    for delay in 0.05, 0.5, 5:
        iteration_count = run_until_interrupted(kernel, interrupt_signal, delay)
        if iteration_count > 1:  # otherwise the flag was set before the kernel started
            break
    assert 1 < iteration_count < MAX_ITERATIONS


def test_worker_error_propagates_without_cancelling():
    token = CancellationToken()
    with pytest.raises(ZeroDivisionError):
        token.run_interruptibly(lambda: 1 / 0)
    assert token.run_interruptibly(threading.get_ident) != threading.get_ident()
    assert not token.flags.any()


@pytest.fixture
def cancelled_tokens(monkeypatch):
    initialize = CancellationToken.__init__
    monkeypatch.setattr(CancellationToken, "__init__", lambda t: initialize(t) or t.cancel())


def test_cancelled_fit_leaves_model_unfitted(cancelled_tokens):
    model = DecisionTreeRegressor()
    with pytest.raises(CancelledError):
        model.fit([[0], [1], [2]], [0, 1, 2])
    assert not hasattr(model, "tree_")


def test_cancelled_kernels_skip_search(cancelled_tokens, monkeypatch):
    monkeypatch.setattr(CancellationToken, "raise_if_cancelled", lambda token: None)
    model = DecisionTreeRegressor(device="cpu").fit([[0], [1], [2]], [0, 1, 2])
    assert model.tree_.node_count == 1


@pytest.mark.slow
def test_interrupt_during_fit_trees_raises_and_cancels_kernel(interrupt_signal, monkeypatch):
    has_raised, results = threading.Event(), queue.SimpleQueue()
    grow_batch = eager.grow_batch

    def interrupt_and_grow(*args):
        signal.pthread_kill(threading.main_thread().ident, interrupt_signal)
        is_interrupted = has_raised.wait(timeout=30)
        trees, gains = grow_batch(*args)
        results.put((is_interrupted, np.asarray(gains)))
        return trees, gains

    monkeypatch.setattr(eager, "grow_batch", interrupt_and_grow)
    with jax.default_device("cpu"), pytest.raises(KeyboardInterrupt):
        fit_trees(np.arange(4.0)[:, None], np.arange(4.0))
    has_raised.set()
    is_interrupted, gains = results.get(timeout=300)
    assert is_interrupted and not (gains > 0).any()
