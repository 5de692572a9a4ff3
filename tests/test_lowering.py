"""Each solver and its gradient lower for accelerators, at full precision and with no callback."""

import jax
import numpy as np
import pytest

import kerneljax as kj
from kerneljax.linalg import platform
from tests.helpers import KEY
from tests.zoo import COMPONENTS, MODELS

pytestmark = pytest.mark.float32


def outputs(model, X, *y, **options):
    return model.fit(X, *y, **options)(X[:5]).sum()


def labels(y):
    return 1 * (y > 0) + (y > 1)


def features(k, X):
    random = kj.fourier_features(k, 32, input_dim=2, key=KEY)
    return random, kj.nystrom_features(k, X, 16, key=KEY)


def iterative_posterior(k, X, y):
    post = kj.GP(k, 0.3, solver=kj.CG()).condition(X, y)
    return post.mean_and_variance(X[:5])[1].sum() + post.sample_function(key=KEY)(X[:5]).sum()


SOLVERS = {name: lambda *args, f=f: f(*args, None) for name, f in MODELS.items()} | {
    "cg_likelihood": lambda k, X, y: kj.GP(k, 0.3, solver=kj.CG()).loss(X, y, key=KEY),
    "cg_posterior": iterative_posterior,
    "falkon": lambda k, X, y: outputs(kj.KernelRidge(k, 0.3, solver=kj.Falkon(50)), X, y),
    "features": lambda k, X, y: sum(outputs(kj.KernelRidge(f, 0.3), X, y) for f in features(k, X)),
    "collapsed": lambda k, X, y: kj.SparseGP(k, X[:20], 0.3).loss(X, y),
    "variational": lambda k, X, y: kj.VariationalGP(k, X[:20], kj.StudentT()).loss(X, y, key=KEY),
    "svc": lambda k, X, y: outputs(kj.SVC(k), X, labels(y), classes=(0, 1, 2)),
    "svr_by_smo": lambda k, X, y: outputs(kj.SVR(k, solver=kj.SMO()), X, y),
    "one_class": lambda k, X, y: outputs(kj.OneClassSVM(k), X),
    "primal_svc": lambda k, X, y: outputs(kj.LinearSVC(C=k.lengthscale), X, y > 0, classes=(0, 1)),
    "logistic": lambda k, X, y: outputs(kj.KernelLogistic(k), X, y > 0, classes=(0, 1)),
    "perceptron": lambda k, X, y: outputs(kj.KernelPerceptron(k), X, y > 0, classes=(0, 1)),
    "components": lambda *args: sum(f(*args, None) for f in COMPONENTS.values()),
    "minimize": lambda k, X, y: kj.minimize(lambda s: kj.mmd2(k, X, s * X), 0.5).params,
}


@pytest.fixture(scope="module", autouse=True)
def _accelerator_tiles():
    with platform.tuned(platform.tuning("gpu")):
        yield


@pytest.mark.parametrize("name", SOLVERS)
def test_lowers_for_cuda_and_tpu(name):
    step = jax.jit(jax.value_and_grad(SOLVERS[name]))
    data = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(9001, 2), (9001,)])
    module = jax.export.export(step, platforms=["cuda", "tpu"])(kj.Matern(0.8), *data).mlir_module()
    assert "callback" not in module
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
