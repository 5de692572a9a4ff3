"""The speed, level and power of the tests, beside hyppo's. Name parts to run only those."""

import sys
import warnings

import jax
import numpy as np
from hyppo.independence import Hsic
from hyppo.ksample import MMD

import kerneljax as kj
from benchmarks.timing import fact, header, row, seconds

warnings.filterwarnings("ignore", module="hyppo")
rng, key = np.random.default_rng(0), jax.random.key(0)


def mmd(X, Y, key):
    return kj.mmd_test(None, X, Y, key=key)


def hsic(X, Y, key):
    return kj.hsic_test(None, None, X, Y, key=key)


def ksd(_, Y, key):
    return kj.ksd_test(None, lambda x: -x, Y, key=key)


def rejections(test, X, Y):
    trials = X, Y, jax.random.split(key, len(X))
    return float(np.mean(jax.lax.map(lambda trial: test(*trial).pvalue, trials) <= 0.0501))


def speed():
    header("One-kernel tests, 1,000 + 1,000 points, d = 10, 200 permutations, float64")
    X, Y = rng.normal(size=(2, 1000, 10))
    median = lambda *samples: kj.RBF(kj.median_distance(*samples))
    for name, ours, peer, target in [
        ("MMD", lambda: kj.mmd_test(median(X, Y), X, Y, 200, key=key), MMD(), 200),
        ("HSIC", lambda: kj.hsic_test(median(X), median(Y), X, Y, 200, key=key), Hsic(), 30),
    ]:
        with jax.enable_x64(True):
            time, result = seconds(ours, budget=1)
        peer.test(X[:30], Y[:30], reps=5, auto=False)  # compiles
        run = lambda peer=peer: peer.test(X, Y, reps=200, auto=False, workers=-1).pvalue
        peer_time, pvalue = seconds(run, warm=False, budget=0.1)
        note = f"p = {result.pvalue:.2f} (hyppo {pvalue:.2f})"
        row(f"{name} test, median bandwidth included", time, {"hyppo": peer_time}, target, note)


def level():
    header("Rejections at 5% in 1,000 null trials: default kernels, n = 100, d = 2")
    for test in (mmd, hsic, ksd):
        rate = rejections(test, *rng.normal(size=(2, 1000, 100, 2)))
        fact(f"`{test.__name__}_test`", f"{rate:.1%}", "3.7% to 6.4%")


def power(trials=500):
    header(f"Power at 5% in {trials} trials: defaults, n = 100 (blobs 300)")
    normal = lambda n, d: rng.normal(size=(trials, n, d))
    centres = lambda: 10 * rng.integers(3, size=(trials, 300, 2))
    x = rng.uniform(-np.pi, np.pi, size=(trials, 100, 1))
    for name, test, peer, X, Y in [
        ("mean shift of 0.4, d = 1", mmd, MMD(), normal(100, 1), normal(100, 1) + 0.4),
        ("mean shift of 0.15, d = 10", mmd, MMD(), normal(100, 10), normal(100, 10) + 0.15),
        ("deviation times 1.15, d = 10", mmd, MMD(), normal(100, 10), 1.15 * normal(100, 10)),
        (
            "blobs",
            mmd,
            MMD(),
            centres() + normal(300, 2),
            centres() + normal(300, 2) @ [[1, 0.9], [0, 0.44]],
        ),
        ("y = sin 3x + noise", hsic, Hsic(), x, np.sin(3 * x) + normal(100, 1)),
    ]:
        theirs = np.mean([peer.test(*trial).pvalue <= 0.05 for trial in zip(X, Y, strict=True)])
        fact(name, f"{rejections(test, X, Y):.0%}", f"hyppo {theirs:.0%}")


for part in sys.argv[1:] or ("speed", "level", "power"):
    globals()[part]()
