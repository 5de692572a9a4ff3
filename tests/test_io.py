"""Saving and loading, by our own files, pickle, Equinox and `jax.export`."""

import datetime
import inspect
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kerneljax as kj
from kerneljax.io.classes import field_names, own_classes
from tests.helpers import KEY, close
from tests.saved import CASES, NEW, TABLE, X, k, y
from tests.zoo import KERNELS, Gibbs, mlp

FORMAT_1 = Path(__file__).with_name("format_1.npz")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def again(path, thing, like=None):
    kj.save(path, thing)
    return kj.load(path, like=like)


def same(loaded, saved):
    assert jax.tree.structure(loaded) == jax.tree.structure(saved)
    chex.assert_trees_all_equal(*map(jax.tree.leaves, (loaded, saved)), strict=True)


def edit(path, change):
    entries = dict(np.load(path))
    text = change(entries["kerneljax"].tobytes().decode())
    np.savez(path, **entries | {"kerneljax": np.frombuffer(text.encode(), np.uint8)})


def trend(x):
    return jnp.array([0.3, -0.2]) @ x


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_comes_back_whole(name, path):
    thing = CASES[name][0]()
    same(again(path, thing), thing)
    same(pickle.loads(pickle.dumps(thing)), thing)
    eqx.tree_serialise_leaves(path, thing)
    same(eqx.tree_deserialise_leaves(path, jax.tree.map(jnp.zeros_like, thing)), thing)


@pytest.mark.slow
def test_a_file_of_format_1_gives_the_results_that_it_recorded():
    for name, (thing, results) in kj.load(FORMAT_1).items():
        chex.assert_trees_all_close(CASES[name][1](thing), results, rtol=1e-7, atol=1e-9)


def test_the_classes_of_format_1_keep_their_fields():
    # The record cannot hold those that need `like=`.
    for name, fields in json.loads(FORMAT_1.with_suffix(".json").read_text()).items():
        assert set(field_names(own_classes()[name])) == set(fields)


def test_a_file_of_format_1_opens():
    saved = kj.load(FORMAT_1)
    assert saved["svc"][0].classes == (datetime.date(2020, 1, 1), datetime.date(2020, 1, 2))
    assert list(kj.unconstrain(saved["gp"][0])[0])[-1] == "noise_variance"
    with pytest.raises(ValueError, match="width"):
        saved["posterior"][0].predict(TABLE[["width", "height"]])


@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_takes_its_values_from_the_file(name, path):
    kernel = KERNELS[name]()
    same(again(path, kernel, like=jax.tree.map(lambda x: x / 2, kernel)), kernel)


@pytest.mark.slow
@pytest.mark.float32
@pytest.mark.parametrize("name", ["items", "on_features", "path"])
def test_float32_loads_under_x64(name, path):
    make, use = CASES[name]
    kj.save(path, thing := make())
    expected = jax.tree.leaves(use(thing))[0]
    with jax.enable_x64():
        found = jax.tree.leaves(use(kj.load(path)))[0]
    assert found.dtype == np.float64
    close(found, expected, 1e-4)


@pytest.mark.slow
def test_a_new_process_predicts_the_same(path):
    post = kj.GP(k(), 0.3).condition(X, y)
    kj.save(path, {"post": post, "X": NEW, "expected": post.mean_and_variance(NEW)})
    script = (
        "import sys, chex, kerneljax as kj; s = kj.load(sys.argv[1]);"
        "chex.assert_trees_all_equal(s['post'].mean_and_variance(s['X']), s['expected'])"
    )
    environment = os.environ | {"JAX_ENABLE_X64": "1"}
    subprocess.run([sys.executable, "-c", script, path], check=True, env=environment)


def test_like_supplies_code_and_the_file_supplies_values(path):
    def model(rate, shift, seed):
        network = jax.tree.map(lambda x: x * seed if eqx.is_array(x) else x, mlp())
        kernel = Gibbs(rate).warp(network).modulate(lambda x: 1 + jnp.sum((x - shift) ** 2))
        return kj.GP(kernel, 0.3, mean=trend)

    post, fresh = model(0.3, jnp.array([1.0, 2.0]), 1).condition(X, y), model(2.0, jnp.zeros(2), 3)
    for like in fresh, fresh.condition(X + 1, y):
        same(again(path, post, like).mean_and_variance(NEW), post.mean_and_variance(NEW))
    with pytest.raises(ValueError, match=r"holds Gibbs at expansion.kernel.kernel.kernel.*like="):
        kj.load(path)
    with pytest.raises(ValueError, match=r"<lambda> at mean of like= gives other values"):
        kj.load(path, like=fresh.replace(mean=lambda x: 1.1 * trend(x)))


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda: kj.Matern(0.4).warp(mlp()), "has RBF at kernel, but like= has Matern"),
        (lambda: kj.RBF([1, 2]).warp(mlp()), r"shape \(\) at kernel.lengthscale.*shape \(2,\)"),
        (lambda: kj.RBF().warp(eqx.nn.MLP(2, 2, 5, 1, jnp.tanh, key=KEY)), r"shape \(5, 2\)"),
        (lambda: kj.RBF().warp(eqx.nn.MLP(2, 2, 2, 2, jnp.tanh, key=KEY)), "2 parts"),
        (lambda: kj.RBF().warp(eqx.nn.MLP(2, 2, 2, 1, key=KEY)), "tanh at .*activation.* relu"),
        (kj.Linear, "has Warped, but like= has Linear"),
    ],
)
def test_like_must_match(like, message, path):
    with pytest.raises(ValueError, match=message):
        again(path, kj.RBF(0.4).warp(mlp()), like())


def test_a_fitted_model_refuses_a_like_with_another_kernel(path):
    f = kj.KernelExpansion(kj.RBF(0.4), X, y)
    for like in kj.Matern(), kj.KernelRidge(kj.Matern()), f.replace(kernel=kj.Matern()):
        with pytest.raises(ValueError, match="has RBF at kernel, but like= has Matern"):
            again(path, f, like)


def test_other_leaves(path):
    labels = (
        b"\xff",
        datetime.datetime(2020, 1, 2, 3),
        datetime.timedelta(1, 2, 3),
        (1, "a"),
        None,
    )
    assert again(path, labels) == labels
    half, key, day = again(path, [jnp.ones(3, jnp.bfloat16), KEY, np.datetime64("2020-01-02")])
    assert (half.dtype, half.sum(), key, day) == (jnp.bfloat16, 3, KEY, np.datetime64("2020-01-02"))


def test_bad_files_get_clear_errors(path):
    kj.save(path, k())
    whole = path.read_bytes()
    flipped = whole.replace(b'"Matern"', b'"Matetn"')
    for content in whole[: len(whole) // 2], b"", b"a,b\n1,2\n", pickle.dumps(k()), flipped:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"not written by kj.save, or is damaged or cut short"):
            kj.load(path)
    for entries in {"weights": np.ones(3)}, {"kerneljax": np.array([{}])}:
        np.savez(path, **entries)
        with pytest.raises(ValueError, match=r"not written by kj.save"):
            kj.load(path)

    path.write_bytes(whole)
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"float64.*jax_enable_x64"):
        kj.load(path)
    edit(path, lambda text: json.dumps(json.loads(text) | {"format": 2}))
    with pytest.raises(ValueError, match="has format 2, but this kerneljax reads up to format 1"):
        kj.load(path)


def test_a_name_in_the_file_is_not_imported(path, monkeypatch):
    (path.parent / "planted.py").write_text("class Kernel: pass")
    monkeypatch.syspath_prepend(path.parent)
    kj.save(path, kj.RBF())
    edit(path, lambda text: text.replace('"RBF"', '"planted.Kernel"'))
    with pytest.raises(ValueError, match=r"names 'planted.Kernel', which this kerneljax does not"):
        kj.load(path)
    assert "planted" not in sys.modules


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    kj.save(path, kj.RBF(0.4))
    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipFile, "open", lambda *a, **k: full_disk())
        with pytest.raises(OSError, match="No space"):
            kj.save(path, kj.RBF(0.9))
    assert kj.load(path).lengthscale == 0.4
    assert list(path.parent.iterdir()) == [path]


def test_pickle_and_export_of_a_posterior_with_a_function():
    post = kj.GP(k(), 0.3, mean=trend).condition(X, y)
    same(pickle.loads(pickle.dumps(post)).predict(NEW), post.predict(NEW))
    exported = jax.export.export(jax.jit(post.mean_and_variance))(NEW)
    close(jax.export.deserialize(exported.serialize()).call(NEW), post.mean_and_variance(NEW))


def test_no_two_classes_share_a_name():
    modules = (m for name, m in list(sys.modules.items()) if name.startswith("kerneljax."))
    found = {c for m in modules for c in vars(m).values() if isinstance(c, type)}
    ours = {c for c in found if issubclass(c, kj.Module) and not inspect.isabstract(c)}
    assert {c for c in ours if "sklearn" not in c.__module__} <= set(own_classes().values())
