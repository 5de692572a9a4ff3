"""Each solver and its gradient lower for accelerators, at full precision and with no callback."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

import kerneljax as kj
from kerneljax.linalg import platform
from tests.helpers import KEY
from tests.zoo import COMPONENTS, KERNELS, MODELS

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


def updated(k, X, y):
    post = kj.GP(k, 0.3).condition(X, y).update(X[:3] + 1, y[:3], grow=True)
    return post.sample_function(key=KEY)(X[:5]).sum() + post.covariance(X[:5]).sum()


def variational_posterior(k, X, y):
    gp = kj.VariationalGP(k, X[:20], kj.Softmax(3, classes=(0, 1, 2)))
    return gp.condition(X, labels(y), key=KEY).predict_proba(X[:5])[0, 0]


def calibrated(k, X, y):
    models = (kj.Calibrated(kj.SVC(k), method) for method in ("platt", "isotonic"))
    return sum(m.fit(X, y > 0, classes=(0, 1)).predict_proba(X[:5])[0, 0] for m in models)


def acquisitions(k, X, y):
    post = kj.GP(k, 0.3).condition(X, y)
    kinds = kj.LogExpectedImprovement, kj.ConfidenceBound, kj.ThompsonSampling, kj.LargestVariance
    return sum(kind()(post, X[:5], key=KEY).sum() for kind in kinds)


def other_statistics(k, X, y):
    pairs = kj.cka(k, k, X, y) + kj.alignment(k, X, y) + kj.dhsic([k, k, k], [X, y, y**2])
    samples = kj.mmd2(k, X, X + 1, "linear") + kj.mmd2_variance(k, X, X + 1)
    return pairs + samples + kj.witness(k, X, X + 1)(X[:5]).sum()


def significance(k, X, y):
    two_samples, pairs = kj.mmd_test(None, X, X + 1, key=KEY), kj.hsic_test(k, k, X, y, key=KEY)
    return two_samples.pvalue + pairs.pvalue + kj.ksd_test(k, jnp.negative, X, key=KEY).pvalue


def bayesian_optimizer(k, X, y):
    search = kj.BayesianOptimizer([(0, 1), (0, 2)], budget=40).tell(X[:30], y[:30])
    return search.ask(key=KEY) + search.recommend()


def slow(names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def strings():
    return kj.encode_strings(["GATTACA", "TAG", "CAT", "ATTAC"])


def graphs():
    return kj.encode_graphs([[(i, (i + 1) % n) for i in range(n)] for n in range(3, 7)], paths=True)


def sets():
    return kj.encode_sets([[1, 3], [5], [2, 4, 6], [0]])


SOLVERS = {name: lambda *args, f=f: f(*args, None) for name, f in MODELS.items()} | {
    "cg_likelihood": lambda k, X, y: kj.GP(k, 0.3, solver=kj.CG()).loss(X, y, key=KEY),
    "cg_posterior": iterative_posterior,
    "falkon": lambda k, X, y: outputs(kj.KernelRidge(k, 0.3, solver=kj.Falkon(50)), X, y),
    "features": lambda k, X, y: sum(outputs(kj.KernelRidge(f, 0.3), X, y) for f in features(k, X)),
    "collapsed": lambda k, X, y: kj.SparseGP(k, X[:24], 0.3).loss(X, y),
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
MORE_SOLVERS = {
    "updated": updated,
    "sparse_posterior": lambda k, X, y: kj.SparseGP(k, X[:24], 0.3).condition(X, y)(X[:5]).sum(),
    "natural_gradients": variational_posterior,
    "laplace_posterior": lambda k, X, y: (
        kj.LaplaceGP(k, classes=(0, 1)).condition(X, y > 0).predict_proba(X[:5])[0, 0]
    ),
    "softmax": lambda k, X, y: outputs(kj.KernelLogistic(k), X, labels(y), classes=(0, 1, 2)),
    "ridge_by_cg": lambda k, X, y: outputs(kj.KernelRidge(k, 0.3, solver=kj.CG()), X, y),
    "eigh": lambda k, X, y: outputs(kj.KernelPCA(k, solver=kj.Eigh()), X),
    "swept_lanczos": lambda k, X, y: outputs(kj.KernelPCA(k, solver=kj.Lanczos(max_bytes=1)), X),
    "fast_features": lambda k, X, y: sum(
        kj.fourier_features(k, 32, input_dim=2, key=KEY, method=method)(X).sum()
        for method in ("orthogonal", "fastfood")
    ),
    "svc_loss": lambda k, X, y: kj.SVC(k, classes=(0, 1)).loss(X, y > 0),
    "calibrated": calibrated,
    "acquisitions": acquisitions,
    "other_statistics": other_statistics,
}
# Their results are choices, and have no gradient.
SEARCHES = {
    "significance": significance,
    "bayesian_optimizer": bayesian_optimizer,
    "spectral_clustering": lambda k, X, y: kj.SpectralClustering(k).fit(X, key=KEY).labels,
    "tune": lambda k, X, y: kj.tune(kj.GP(k, 0.3), X, y).loss,
    "adam": lambda k, X, y: kj.minimize(kj.mmd2, k, X, X + 1, optimizer=optax.adam(0.1)).loss,
    "hsic_select": lambda k, X, y: kj.hsic_select(k, k, X, y, 1),
}
STRUCTURED = {
    "spectrum": lambda: (kj.Spectrum(2), strings()),
    "subsequence": lambda: (kj.Subsequence(2, 0.6).normalize(), strings()),
    "subtrees_and_paths": lambda: (kj.WeisfeilerLehman(2) + kj.ShortestPath(), graphs()),
    "walks_and_graphlets": lambda: (kj.RandomWalk(0.2) + kj.Graphlet(), graphs()),
    "sets": lambda: (kj.SetMean(kj.RBF(0.8)) + kj.SetRBF(kj.RBF(0.8), 1.3), sets()),
    "nodes": lambda: (kj.Diffusion(PATH, 1.3) + kj.GraphMatern(PATH, 1.3), np.arange(4.0)),
    "counts": lambda: (kj.ChiSquared(0.7) + kj.Categorical(1.3), np.eye(4)),
    "outputs": lambda: (kj.ICM(kj.RBF(0.8), 2), (np.arange(4.0), np.arange(4.0) % 2)),
    "derivatives": lambda: (kj.Derivative(kj.Matern(0.8)), kj.encode_derivatives(np.eye(4), 1)),
}
PATH = [(0, 1), (1, 2), (2, 3)]


@pytest.fixture(scope="module", autouse=True)
def _accelerator_tiles():
    with platform.tuned(platform.tuning("gpu")):
        yield


def data(n=9001, d=2, sharding=None):
    return [jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding) for shape in [(n, d), (n,)]]


def check_lowering(function, *arguments):
    exported = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments)
    module = exported.mlir_module()
    assert "callback" not in module
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", module)
    assert products
    assert all("HIGHEST" in line for line in products)
    return exported


@pytest.mark.parametrize("name", [*SOLVERS, *slow(MORE_SOLVERS)])
def test_lowers_for_cuda_and_tpu(name):
    check_lowering(jax.value_and_grad((SOLVERS | MORE_SOLVERS)[name]), kj.Matern(0.8), *data())


@pytest.mark.slow
@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_lowers(name):
    check_lowering(SEARCHES[name], kj.Matern(0.8), *data())


@pytest.mark.slow
def test_every_kernel_lowers():
    product = lambda kernels, X, y: sum(k.matvec(X, X, y).sum() for k in kernels)
    kernels = [make() for make in KERNELS.values()]
    check_lowering(jax.value_and_grad(product), kernels, *data())


@pytest.mark.slow
def test_distances_by_a_product_lower():
    check_lowering(jax.value_and_grad(kj.mmd2, 1), kj.Matern(0.8), *data(d=64)[:1] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", STRUCTURED)
def test_a_kernel_on_structures_lowers(name):
    kernel, X = STRUCTURED[name]()
    product = lambda k, X: k.matvec(X, X, np.ones((4, 2))).sum()
    check_lowering(jax.value_and_grad(product), 1.5 * kernel, X)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mmd", "cg_likelihood", "collapsed"])
def test_sharded_rows_lower_for_eight_accelerators(name):
    rows = NamedSharding(AbstractMesh((8,), ("rows",)), PartitionSpec("rows"))
    step = jax.value_and_grad(SOLVERS[name])
    exported = check_lowering(step, kj.Matern(0.8), *data(80_008, sharding=rows))
    assert exported.nr_devices == 8
    assert "manual_computation" in exported.mlir_module()
