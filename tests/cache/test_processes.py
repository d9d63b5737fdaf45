"""The cache and JAX across real processes."""

import json
import os
import subprocess
import sys

import pytest

from jaxcart import DecisionTreeRegressor, save

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's fork")

PRELUDE = """
import json, multiprocessing, os, sys, warnings
import jax, numpy as np, sklearn.base
preloaded_modules = set(sys.modules)
from jaxcart import *

warnings.filterwarnings("ignore", ".*fork")
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
X = np.random.default_rng(0).random((50, 3))
y = X.sum(axis=1)

def run_in_children(*tasks):
    '''Run each task in a forked process, all at once. Return their results or exceptions.'''
    context = multiprocessing.get_context("fork")
    results, start = context.Queue(), context.Barrier(len(tasks))
    def run_task(index):
        start.wait()
        try:
            results.put((index, tasks[index]()))
        except Exception as error:
            results.put((index, repr(error)))
    for index in range(len(tasks)):
        context.Process(target=run_task, args=[index], daemon=True).start()
    return [result for _, result in sorted(results.get(timeout=200) for _ in tasks)]
"""


def run_script(script, **environment):
    command = [sys.executable, "-c", PRELUDE + script]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_import_loads_no_slow_optional_module():
    modules = run_script("print(json.dumps(list(sys.modules.keys() - preloaded_modules)))")
    slow = {"sklearn.metrics", "sklearn.model_selection", "sklearn.tree", "sklearn.ensemble"}
    slow |= {"scipy.special", "scipy.stats", "matplotlib", "hypothesis", "onnx", "polars"}
    assert slow & set(modules) == set()


@pytest.mark.slow
def test_later_processes_neither_trace_nor_compile(tmp_path):
    """Sixteen processes write one entry concurrently, and sixteen more read a fit's entries."""
    script = """
from jaxcart.cache import cached_jit
from jaxcart.kernels.primitives.pytrees import tree_add

def write_entry():
    return cached_jit(tree_add)(np.int32(1), np.int32(2)).item()

def fit():
    settings = jax.config.values
    predictions = DecisionTreeRegressor(max_depth=3, n_jobs=1).fit(X, y).predict(X)
    r2 = float(batched_r2(y, jax.device_put(predictions)))
    return [r2, *predictions], len(events), jax.config.values == settings

print(json.dumps([run_in_children(fit, *[write_entry] * 16), run_in_children(*[fit] * 16)]))
"""
    (first, *sums), later = run_script(script, JAXCART_CACHE_DIR=str(tmp_path), JAX_PLATFORMS="cpu")
    results, n_events, are_settings_unchanged = first
    assert sums == [3] * 16 and n_events > 0
    assert later == [[results, 0, True]] * 16
    assert {path.suffix for path in tmp_path.iterdir()} == {".kernel"}
    assert are_settings_unchanged


def test_child_forked_after_load_predicts(tmp_path):
    model = DecisionTreeRegressor().fit([[0], [1]], [3, 5])
    save(model, tmp_path / "model")
    script = f"""
model = load({str(tmp_path / "model")!r})
print(json.dumps(run_in_children(lambda: model.predict([[1]]).tolist())))
"""
    assert run_script(script) == [[5]]


@pytest.mark.slow
def test_child_forked_after_fit_returns_or_raises_with_advice():
    script = """
tree = DecisionTreeRegressor().fit(X, y)
forest = RandomForestRegressor(2, bootstrap=False).fit(X, y)
boosting = GradientBoostingRegressor(n_estimators=2).fit(X, y)
function, rows, targets = tree.to_jax(), jax.device_put(X), jax.device_put(y)
tree.predict(X)
many = np.tile(y, (9000, 1))
r2_score(y, y), batched_r2(y, many)
errors = run_in_children(
    lambda: DecisionTreeClassifier().fit(X, y > 1),
    lambda: DecisionTreeRegressorCV().fit(X, y),
    lambda: RandomForestRegressor(2).fit(X, y),
    lambda: GradientBoostingRegressor().fit(X, y),
    lambda: split_impurities(X, y > 1),
    lambda: tree.predict(X),
    lambda: tree.predict(rows.astype(np.float32)),
    lambda: tree.tree_.apply(X),
    lambda: forest.predict(X),
    lambda: boosting.predict(X),
    lambda: shap_values(tree, X),
    lambda: tree.to_jax(),
    lambda: function(X),
    lambda: r2_score(targets, targets),
    lambda: gini(targets),
)
results = run_in_children(
    lambda: batched_r2(y, many).min(), lambda: 2 * gini([1, 1]), lambda: len(export_text(tree)) > 0
)
print(json.dumps([errors, results]))
"""
    errors, results = run_script(script)
    assert [error for error in errors if "get_context('spawn')" not in error] == []
    assert results == [1, 1, 1]
