"""Nothing is lost in saving, and nothing loads as other than it was."""

import contextlib
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import pickle
import uuid

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import kerneljax as kj
from tests.helpers import close
from tests.saved import NEW, TABLE, X, y
from tests.test_io import again, path, same  # noqa: F401
from tests.zoo import Gibbs, mlp

# ruff: noqa: F811


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Power:
    scale: jax.Array
    order: int = dataclasses.field(metadata={"static": True})

    def __call__(self, x):
        return self.scale * x**self.order


class Maps(kj.Module):
    rate: jax.Array
    options: object = kj.static(None)

    def grow(self, x):
        return jnp.exp(self.rate * x)

    def wave(self, x):
        return jnp.sin(self.rate * x)


def leaky(slope):
    return functools.partial(jax.nn.leaky_relu, negative_slope=slope)


@pytest.mark.parametrize(
    "make",
    [
        lambda other: eqx.nn.Lambda(leaky(0.2 + other)),
        lambda other: leaky(0.2 + other),
        lambda other: Power(jnp.array(0.7), 2 + other),
        lambda other: Partial(jnp.add if other else jnp.multiply, jnp.array(0.7)),
        lambda other: Maps(0.7).wave if other else Maps(0.7).grow,
    ],
)
def test_a_setting_that_cannot_be_stored_must_match(make, path):
    kernel = kj.RBF(0.4).warp(make(0))
    loaded = again(path, kernel, kj.RBF().warp(make(0)))
    same(loaded.function(NEW[0]), kernel.function(NEW[0]))
    with pytest.raises(ValueError, match=r"at function.*but like= has"):
        kj.load(path, like=kj.RBF().warp(make(1)))


def test_an_object_is_not_known_by_its_address(path):
    saved, like = Maps(0.7, object()), Maps(2.0, object())
    assert again(path, saved, like).rate == 0.7


@pytest.mark.parametrize(
    "thing", [TABLE, {"model": kj.Linear(), "X": [TABLE]}, np.ma.array([1, 2], mask=[0, 1]), len]
)
def test_what_would_be_lost_is_refused(thing, path):
    with pytest.raises(TypeError, match="cannot be saved"):
        kj.save(path, thing)


def test_like_may_be_the_model_of_any_fitted_part(path):
    def gp(rate):
        return kj.GP(kj.Sum(a=Gibbs(rate), b=kj.RBF(rate).warp(mlp())), 0.3)

    post = gp(0.3).condition(X, y)
    saved = {"whole": post, "parts": [post.component("a"), post.component("b")]}
    same(again(path, saved, {"whole": gp(2.0), "parts": [gp(2.0).kernel] * 2}), saved)


@pytest.mark.slow
def test_like_may_be_a_model_of_two_kernels(path):
    f = kj.KernelCCA(kj.RBF(1.3).warp(mlp()), Gibbs(0.3)).fit(X, X[::-1])
    same(again(path, f, kj.KernelCCA(kj.RBF().warp(mlp()), Gibbs(2.0))), f)


def test_labels_of_other_types(path):
    labels = decimal.Decimal("0.10"), fractions.Fraction(1, 3), uuid.UUID(int=7), datetime.time(3)
    assert again(path, labels) == labels
    Side = enum.Enum("Side", ["LEFT", "RIGHT"])
    f = kj.SVC(kj.RBF(1.3), 3.0).fit(X, [Side.LEFT if high else Side.RIGHT for high in y > 2])
    assert again(path, f, kj.SVC(kj.RBF(), classes=list(Side))).classes == tuple(Side)


def test_wide_integers_are_not_wrapped(path):
    kj.save(path, jnp.array([2**40]))
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"int64.*jax_enable_x64"):
        kj.load(path)


def test_a_flipped_bit_is_reported_or_harmless(path):
    kj.save(path, values := np.sin(np.arange(2000.0)))
    whole = path.read_bytes()
    for place in *range(80), *range(len(whole) - 140, len(whole)):
        for bit in 1, 2, 64:
            path.write_bytes(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
            with contextlib.suppress(ValueError):
                assert np.array_equal(kj.load(path), values)


def test_a_private_file_stays_private(path):
    path.touch(0o600)
    kj.save(path, kj.Linear())
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match="no folder"):
        kj.save(path.parent / "absent" / "model.npz", kj.Linear())


def test_a_fitted_lambda_is_copied_but_not_pickled():
    f = kj.KernelExpansion(kj.RBF(0.4).warp(lambda x: jnp.sin(x)), X, y)
    close(copy.deepcopy(f)(NEW), f(NEW))
    with pytest.raises(TypeError, match=r"<lambda> cannot be pickled. Use kj.save"):
        pickle.dumps(f)


def test_models_fitted_under_vmap(path):
    rates = jnp.array([0.3, 0.7])
    batch = jax.vmap(lambda rate: kj.KernelExpansion(kj.RBF(rate), X, y))(rates)
    same(again(path, batch), batch)
    warped = lambda rate: kj.KernelExpansion(kj.RBF(0.4).warp(lambda x: rate * x), X, y)
    with pytest.raises(TypeError, match="fitted under vmap"):
        kj.save(path, jax.vmap(warped)(rates))


def test_a_network_with_relu_is_pickled():
    kernel = kj.RBF(0.4).warp(eqx.nn.MLP(2, 2, 2, 1, jax.nn.relu, jnp.tanh, key=jax.random.key(0)))
    same(pickle.loads(pickle.dumps(kernel)), kernel)
    same(copy.deepcopy(kernel), kernel)
