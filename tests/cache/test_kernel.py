"""`cached_jit` within one process, where `clear_cache` simulates a new process."""

import errno
import os
import threading
import warnings
from dataclasses import replace
from functools import wraps
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxcart import Criterion
from jaxcart.cache import cached_jit, keys, native_check, store
from jaxcart.inputs.schema import Schema
from jaxcart.kernels.criteria.gini_entropy import Entropy, Gini
from jaxcart.kernels.criteria.poisson import POISSON
from jaxcart.kernels.criteria.squared_error import SQUARED_ERROR
from jaxcart.kernels.primitives import loops
from jaxcart.kernels.primitives.pytrees import tree_add
from jaxcart.runtime.settings import use_kernel_settings

ONES = np.ones(3, np.float32)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCART_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def needs_compilation(compiled):
    """Return a function that adds two arrays as a new process would, and returns if it compiled."""

    def add_arrays(first=ONES, second=ONES):
        before = len(compiled)
        kernel = cached_jit(tree_add)
        kernel.clear_cache()
        total = kernel(first, second)
        np.testing.assert_array_equal(total, np.add(first, second))
        return len(compiled) > before

    return add_arrays


def test_program_is_compiled_once_and_stored_privately(needs_compilation, cache_directory):
    assert [needs_compilation(), needs_compilation()] == [True, False]
    (entry,) = cache_directory.iterdir()
    assert os.name == "nt" or not (cache_directory.stat().st_mode | entry.stat().st_mode) & 0o077


def test_each_shape_dtype_and_device_has_separate_program(needs_compilation, cache_directory):
    on_second_device = jax.device_put(ONES, jax.devices("cpu")[1])
    for array in ONES, ONES[:2], ONES.astype(np.int32), on_second_device:
        assert [needs_compilation(array, array), needs_compilation(array, array)] == [True, False]
    assert cached_jit(tree_add)(ONES, on_second_device).devices() == on_second_device.devices()
    with jax.default_device(jax.devices("cpu")[2]):
        assert cached_jit(tree_add)(ONES, ONES).devices() == {jax.devices("cpu")[2]}


def test_result_dtypes_match_jit():
    kernel = cached_jit(lambda a, b: a * b)
    half, wide = np.float16(2), np.float64(2)
    assert [kernel(half, b).dtype for b in (2.0, np.float32(2), wide)] == ["f2", "f4", "f4"]
    with jax.enable_x64(True):
        assert kernel(half, wide).dtype == np.float64


def test_eval_shape_uses_stored_program_without_tracing(needs_compilation, monkeypatch):
    needs_compilation()
    kernel = cached_jit(tree_add)
    monkeypatch.setattr(kernel, "_jitted", None)  # so that nothing can be traced
    shape = jax.ShapeDtypeStruct((3,), np.float32)
    assert kernel.eval_shape(shape, shape) == shape


def test_result_of_stored_program_is_valid_loop_carry(needs_compilation):
    needs_compilation()
    result = cached_jit(tree_add)(ONES, ONES)
    assert jax.typeof(result) == jax.typeof(jnp.asarray(ONES))
    actual = jax.lax.fori_loop(0, 1, lambda _, carry: jnp.ones(3, np.float32), result)
    np.testing.assert_array_equal(actual, ONES)


def test_static_and_donated_arguments_match_jit():
    kernel = cached_jit(
        lambda power, x, *, times: times * x**power,
        static_argnums=0,
        static_argnames=["times"],
        donate_argnums=1,
    )
    for power, times in (2, 1), (3, 1), (3, 2):
        x = jax.device_put(np.float32(2)) + 0
        assert kernel(power, x, times=times) == times * 2**power
        assert x.is_deleted()


def test_traced_call_ignores_options_and_disk_cache(cache_directory):
    kernel = cached_jit(tree_add, donate_argnums=0, compiler_options=loops.COMPILER_OPTIONS)
    assert jax.jit(jax.vmap(jax.grad(lambda x: kernel(x, x))))(ONES).tolist() == [2, 2, 2]
    assert not cache_directory.exists()


def test_concurrent_calls_compile_once(compiled):
    kernel = cached_jit(lambda x: x + 1)
    threads = [threading.Thread(target=kernel, args=[ONES]) for _ in range(8)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert len(compiled) == 1


def compute_key(*parts):
    return keys.compute_program_key(parts, jax.devices()[0])


def test_distinct_static_values_have_distinct_keys():
    swapped = replace(SQUARED_ERROR, impurity=POISSON.impurity)
    values = [1, 1.0, True, "1", (1,), [1], np.int8(1), np.dtype("f4"), np.dtype("f8"), None]
    values += [Gini(), Entropy(), SQUARED_ERROR, POISSON, swapped, tree_add, loops.read_element]
    values += map(jax.tree.structure, [(1, None), (None, 1), {"a": 1}, {"b": 1}])
    assert len({compute_key(value) for value in values} - {None}) == len(values)
    assert compute_key(replace(SQUARED_ERROR)) == compute_key(SQUARED_ERROR)


def test_schema_as_static_value_has_no_key():
    assert compute_key(Schema.create_numeric(1, ("salary",))) is None


def test_legacy_entries_are_deleted_on_first_use(needs_compilation, cache_directory):
    cache_directory.mkdir(0o700)
    for name in "a" * 64 + ".kernel", "b" * 64 + ".x1_z.partial", "notes.kernel":
        (cache_directory / name).write_text("level-one")
    needs_compilation()
    assert [
        path.name for path in cache_directory.iterdir() if b"level-one" in path.read_bytes()
    ] == ["notes.kernel"]


def test_user_code_has_no_key():
    class UserCriterion(Criterion):
        pass

    @wraps(SQUARED_ERROR.impurity)
    def wrap_impurity(averages, centre):
        return averages[1]

    statistics, impurity = SQUARED_ERROR.statistics, SQUARED_ERROR.impurity
    for value in (
        UserCriterion(statistics, impurity),
        Criterion(statistics, wrap_impurity),
        object(),
        ONES,
    ):
        assert compute_key(value) is None


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(keys, "IMPORTED_SOURCE_DIGEST", "another"),
        lambda patch: patch.setattr(keys.jaxlib, "__version__", "0"),
        lambda patch: patch.setattr(keys, "_describe_processor", lambda: ["another"]),
        lambda patch: patch.setattr(keys, "serialize_xla_options", lambda: b"another"),
    ],
    ids=["source", "jaxlib", "processor", "flags"],
)
def test_key_depends_on_environment(change, monkeypatch):
    before = compute_key(1)
    monkeypatch.setattr(keys, "_describe_hardware", keys._describe_hardware.__wrapped__)
    assert compute_key(1) == before
    change(monkeypatch)
    assert compute_key(1) != before


def test_key_depends_only_on_relevant_settings():
    before = compute_key(1)
    with jax.default_matmul_precision("bfloat16"):
        assert compute_key(1) != before
    with jax.log_compiles(True), jax.transfer_guard("log"):
        assert compute_key(1) == before


def test_changed_source_disables_writes(needs_compilation, tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "compute_source_digest", lambda: "upgraded")
    assert [needs_compilation(), needs_compilation()] == [True, True]


def test_source_digest_covers_nested_files(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "PACKAGE_DIRECTORY", tmp_path)
    assert keys.compute_source_digest() is None
    (tmp_path / "deep").mkdir()
    digests = set()
    for text in "a = 1", "a = 2":
        (tmp_path / "deep" / "module.py").write_text(text)
        digests.add(keys.compute_source_digest())
    assert len(digests - {None}) == 2


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:999] + b"?" * 9 + data[1008:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_corrupt_entry_is_replaced(needs_compilation, cache_directory, corrupt):
    needs_compilation()
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert [needs_compilation(), needs_compilation()] == [True, False]


def test_unloadable_or_renamed_entry_is_replaced(needs_compilation, cache_directory):
    needs_compilation()
    (entry,) = cache_directory.iterdir()
    store.write_entry(cache_directory, entry.name.split(".")[0], b"no pickle")
    assert needs_compilation()
    needs_compilation(ONES[:2], ONES[:2])
    (other,) = set(cache_directory.iterdir()) - {entry}
    other.replace(entry)
    assert [needs_compilation(), needs_compilation()] == [True, False]


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions")
@pytest.mark.parametrize("case", ["group", "world", "entry", "owner"])
def test_entry_writable_by_other_users_is_not_read(
    needs_compilation, cache_directory, case, monkeypatch, caplog
):
    needs_compilation()
    (entry,) = cache_directory.iterdir()
    if case == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    else:
        (entry if case == "entry" else cache_directory).chmod(0o770 if case == "group" else 0o707)
    assert needs_compilation()
    assert ("other users can write" in caplog.text) == (case != "entry")


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=["read-only", "full"])
def test_unwritable_disk_is_still_read(needs_compilation, cache_directory, code, monkeypatch):
    def raise_os_error(*arguments, **options):
        raise OSError(code, os.strerror(code))

    needs_compilation()
    monkeypatch.setattr(os, "utime", raise_os_error)
    monkeypatch.setattr(os, "open" if code == errno.EROFS else "replace", raise_os_error)
    assert [needs_compilation(), needs_compilation(ONES[:2], ONES[:2])] == [False, True]
    assert len(os.listdir(cache_directory)) == 1


def test_uncreatable_directory_disables_cache(needs_compilation, cache_directory):
    cache_directory.write_text("a file")
    assert [needs_compilation(), needs_compilation()] == [True, True]


@pytest.mark.parametrize("home", ["present", "absent", "unknown"])
def test_default_directory_is_used_only_with_home_directory(
    needs_compilation, home, tmp_path, monkeypatch
):
    def get_cache_path(name, **options):
        if home == "unknown":
            raise RuntimeError("Could not determine home directory.")
        return (tmp_path if home == "present" else Path("~")) / name

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JAXCART_CACHE_DIR")
    monkeypatch.setattr(platformdirs, "user_cache_path", get_cache_path)
    assert [needs_compilation(), needs_compilation()] == [True, home != "present"]
    assert os.listdir() == ["jaxcart"] * (home == "present")


def test_empty_cache_dir_variable_disables_cache(needs_compilation, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXCART_CACHE_DIR", "")
    assert [needs_compilation(), needs_compilation(), os.listdir()] == [True, True, []]


@pytest.mark.parametrize("limit", [("MAX_BYTES", 3500), ("MAX_FILES", 3)])
def test_eviction_removes_only_least_recently_used_entries(limit, cache_directory, monkeypatch):
    monkeypatch.setattr(store, *limit)
    a, b, c, d = (letter * 64 for letter in "abcd")
    (store.get_cache_directory() / "notes.txt").write_bytes(bytes(9000))
    for age, name in enumerate([a, b, c]):
        store.write_entry(cache_directory, name, bytes(1000))
        os.utime(cache_directory / f"{name}.v2.kernel", (age, age))
    store.read_entry(cache_directory, a)
    store.write_entry(cache_directory, d, bytes(1000))
    assert {path.name.split(".")[0] for path in cache_directory.iterdir()} == {a, c, d, "notes"}


def test_jax_persistent_cache_does_not_corrupt_entry(needs_compilation, cache_directory, tmp_path):
    settings = {
        "jax_compilation_cache_dir": str(tmp_path / "jax"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in settings}
    try:
        compilation_cache.reset_cache()
        list(map(jax.config.update, settings, settings.values()))
        needs_compilation()
        next(cache_directory.iterdir()).unlink()
        assert [needs_compilation(), needs_compilation()] == [True, False]
    finally:
        list(map(jax.config.update, before, before.values()))
        compilation_cache.reset_cache()


@pytest.mark.parametrize("is_ignored", [False, True])
def test_non_native_loops_warn_once(is_ignored, monkeypatch):
    def call_without_attributes(function, original=loops.xla_metadata_call, **attributes):
        return original(function, inlineable="false")

    def write_indices(buffer, n):
        return loops.fori_loop(
            0, n, lambda i, buffer: loops.write_element(buffer, i, i + 1), buffer
        )

    monkeypatch.setattr(native_check, "_warning_lock", threading.Lock())
    if is_ignored:
        monkeypatch.setattr(loops, "xla_metadata_call", call_without_attributes)
    kernel = cached_jit(
        loops.compile_native(write_indices), compiler_options=loops.COMPILER_OPTIONS
    )
    with warnings.catch_warnings(record=True) as caught, use_kernel_settings():
        warnings.simplefilter("always")
        for size in 4, 8:
            buffer = jax.device_put(jnp.zeros(size, int), jax.devices("cpu")[0])
            assert kernel(buffer, 3)[:4].tolist() == [1, 2, 3, 0]
    assert ["native code" in str(warning.message) for warning in caught] == [True] * is_ignored
