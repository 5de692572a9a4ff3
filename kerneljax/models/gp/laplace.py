"""Gaussian process classification by the Laplace approximation."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import as_columns, n_rows, or_ones
from kerneljax.core.failure import Info, OnFailure, Status
from kerneljax.core.fields import data, static
from kerneljax.core.inputs import Rows, as_rows
from kerneljax.kernels.pairs import Points
from kerneljax.linalg.cholesky import Cholesky, Reserve
from kerneljax.linalg.platform import tuning
from kerneljax.linalg.products import dot
from kerneljax.linalg.random import normal
from kerneljax.linalg.tiles import map_rows
from kerneljax.models.classifier import largest
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.gp.mean import captured, check_mean, mean_at
from kerneljax.models.gp.posterior import draw, latent_mean
from kerneljax.models.gp.posteriors import KernelPosterior
from kerneljax.models.labels import Labels, as_classes, as_labels, decode
from kerneljax.models.logistic import link, newton
from kerneljax.models.logistic.curvature import Curvature
from kerneljax.models.regression import KernelModel, admit_kernel
from kerneljax.models.svm.search import MachineSpace


class LaplacePosterior(KernelPosterior):
    """What `LaplaceGP.condition` returns: a classifier, and a posterior over its latent function.

    `post(X)` is the latent mean: `(m,)` and positive for the later of two classes, or else
    `(m, classes)`. Variances and draws are shaped likewise, and `covariance` is then
    `(classes, m, m)`. Probabilities and draws heed the covariance between classes too.

    >>> post = kj.LaplaceGP(4.0 * kj.RBF(2.0)).condition([-3, -2, 2, 3], ["a", "a", "b", "b"])
    >>> print(post.predict([-3, 3]), post.predict_proba([0]).round(2))
    ['a' 'b'] [[0.5 0.5]]
    """

    curvature: Curvature = data()
    classes: tuple[Any, ...] = static()
    on_failure: OnFailure = static("raise")

    def predict(self, X: Any) -> np.ndarray:  # pyright: ignore
        """The likeliest labels."""
        return decode(self.predict_index(X), self.classes)

    def predict_index(self, X: Any) -> Array:
        """The positions of the predictions in `classes`, or -1 after a failed fit. Traceable."""
        return largest(self(X) if len(self.classes) == 2 else self.predict_proba(X))

    def predict_proba(self, X: Any) -> Array:
        """The probability of each class, averaged over the latent function: `(m, classes)`."""
        X = self.expansion.accept(X).values
        return self._deliver(*self._compute(_probabilities, X))

    @property
    def _on_failure(self) -> OnFailure:
        return self.on_failure

    def _compute(self, function: Any, *arguments: Any) -> tuple:
        return function(self.replace(classes=()), *arguments)  # all labels share compiled code

    def _noise(self, include_noise: bool) -> float:
        if include_noise:
            raise ValueError("Labels have no noise to include. For their odds, use predict_proba.")
        return 0.0

    def _between_classes(self, points: Points) -> Array:
        """The covariance at each point, `(m, t, t)`."""
        U, V = self.curvature.whiten(self._cross(points))
        own = (self.kernel.diagonal(points) - jnp.sum(U**2, axis=1)).T[:, None] * jnp.eye(len(U))
        return own if V is None else own + jnp.einsum("cnm,dnm->mcd", V, V, precision="highest")

    def _variance(self, X: PyTree, noise: Array | float) -> tuple[Array, None]:
        C = map_rows(self._between_classes, self.kernel.points(X), tuning().sum_tile)
        return C[:, 0, 0] if C.shape[1] == 1 else jnp.diagonal(C, axis1=1, axis2=2), None

    def _joint(self, X: PyTree, noise: Array | float) -> tuple[Array, None]:
        own, V = self._blocks(X)
        return own[0] if V is None else own + dot(V.mT, V), None

    def _blocks(self, X: PyTree) -> tuple[Array, Array | None]:
        points = self.kernel.points(X)
        U, V = self.curvature.whiten(self._cross(points))
        return self._prior(points) - dot(U.mT, U), V

    def _draws(
        self, X: PyTree, noise: Array | float, key: Array, n_samples: int
    ) -> tuple[Array, Info]:
        if self.curvature.coupling is None:
            return super()._draws(X, noise, key, n_samples)
        # Each class varies alone, and then all of them by a part that they have in common.
        (own, V), keys = self._blocks(X), jax.random.split(key)
        alone = lambda x: draw(x[0], x[1], self.kernel.variances(X), x[2], n_samples)  # noqa: E731
        means = latent_mean(self, X).T
        draws, infos = jax.lax.map(alone, (means, own, jax.random.split(keys[0], len(own))))
        draws += dot(normal(keys[1], n_samples, n_rows(self.expansion.X)), V)  # pyright: ignore
        return jnp.moveaxis(draws, 0, -1), infos.worst()

    def _correction(self, prior: Array, key: Array) -> tuple[Array, Info]:
        noisy = self.curvature.roots * prior.T + normal(key, *prior.shape).T
        return -self.curvature.solve(noisy[:, :, None])[:, :, 0].T, self.info


@jax.jit
def _probabilities(post: LaplacePosterior, X: PyTree) -> tuple[Array, None]:
    def block(rows: tuple[Array, Points]) -> Array:
        return link.expected_probabilities(rows[0], post._between_classes(rows[1]))

    rows = as_columns(latent_mean(post, X)), post.kernel.points(X)
    return map_rows(block, rows, tuning().sum_tile), None


class LaplaceGP(KernelModel):
    """A GP classifier, whose posterior is taken to be the Gaussian that fits at its mode.

    With two classes, the later has probability $\\sigma(f)$ for $f \\sim GP(\\text{mean}, k)$. With
    more, each class has such a function, and the probabilities are their softmax. For each
    function, all methods take O(n^3) time and O(n^2) memory.

    Attributes:
        mean: a number, one for each of three or more classes, or a function of one point.
        classes: the labels, which are needed under a transform; each method takes them too.

    >>> gp = kj.LaplaceGP(4.0 * kj.RBF(2.0))
    >>> print(f"{gp.log_marginal_likelihood([-3, -2, 2, 3], [0, 0, 1, 1]):.3f}")
    -2.295
    """

    mean: Any = 0.0
    solver: Cholesky = Cholesky()
    classes: Any = eqx.field(default=None, static=True, kw_only=True, converter=as_classes)

    def validate(self) -> None:
        super().validate()
        check_mean(self.mean)
        newton.check_solver(self.solver)
        object.__setattr__(self, "classes", as_classes(self.classes))

    def labels(self, X: Any, y: Any, *, mask: Any = None, classes: Any = None) -> Labels:
        """`y`, checked and encoded. The other methods take the result as `y`, under `jit` too."""
        return self._labels(as_rows(X, mask=mask), y, mask, classes)

    def log_marginal_likelihood(
        self, X: Any, y: Any, *, mask: Any = None, classes: Any = None, return_info: bool = False
    ) -> Any:
        """$\\log p(y \\mid \\hat f) - (\\hat f^T K^{-1} \\hat f + \\log |I + K W|) / 2$.

        $\\hat f$ is the mode, and $W$ the negative Hessian of the log-likelihood there.
        """
        rows = as_rows(X, mask=mask)
        arguments = self._checked(rows, self._labels(rows, y, mask, classes))
        value, info = _log_marginal_likelihood(*arguments)
        return info.deliver_number(value, return_info, self.solver.on_failure)

    def loss(
        self, X: Any, y: Any, *, mask: Any = None, classes: Any = None, return_info: bool = False
    ) -> Any:
        """The negative log marginal likelihood, which `tune` minimises."""
        options = {"mask": mask, "classes": classes, "return_info": True}
        value, info = self.log_marginal_likelihood(X, y, **options)
        return (-value, info) if return_info else -value

    def condition(
        self, X: Any, y: Any, *, mask: Any = None, classes: Any = None
    ) -> LaplacePosterior:
        """The posterior given `y`, which is `(n,)` labels of any type."""
        rows = as_rows(X, mask=mask)
        labels = self._labels(rows, y, mask, classes)
        post = _condition(*self._checked(rows, labels))
        expansion = post.expansion.replace(columns=rows.columns)
        post = post.replace(expansion=expansion, classes=labels.classes)
        return post.info.deliver(post, self.solver.on_failure)

    def search_space(self, X: Any, y: Any, *, mask: Any = None, **_: Any) -> MachineSpace:
        """How `tune` searches."""
        return _LaplaceSpace(X, None, mask)

    def _labels(self, rows: Rows, y: Any, mask: Any, classes: Any) -> Labels:
        return as_labels(y, rows, mask, as_classes(classes) or self.classes)

    def _checked(self, rows: Rows, labels: Labels) -> tuple[Self, PyTree, Labels, Array | None]:
        kernel, mean = admit_kernel(self.kernel, rows), captured(self.mean, rows.values)
        gp, kept = self.replace(kernel=kernel, mean=mean, classes=None), rows.weights
        return gp, rows.values, labels.numbered().replace(largest=rows.n), kept


class _LaplaceSpace(MachineSpace):
    """Starts with latent values of about 4, which are neither sure nor indifferent."""

    is_smooth, n_starts = True, 4

    def scaled(self, model: LaplaceGP, reach: Array, keep_noise: Array) -> LaplaceGP:
        scale = self.data_scale(reach)._replace(variance=jnp.asarray(16.0))
        return model.replace(kernel=model.kernel.scaled_to(scale))

    def for_search(self, model: LaplaceGP) -> LaplaceGP:
        # A search can end right on the limit of what the solver trusts; the fit must be inside.
        return model.replace(solver=model.solver.replace(tolerance=0.8 * model.solver.tolerance))


def _mode(
    gp: LaplaceGP, X: PyTree, labels: Labels, kept: Array | None
) -> tuple[newton.Problem, newton.Point, Curvature, Reserve, Info]:
    targets = link.as_targets(labels.index, len(labels.classes))
    (n, t), instead = targets.shape, "kj.VariationalGP, which takes inducing points"
    K, reserve = newton.kernel_matrix(gp.kernel, X, targets, gp.solver, instead)
    offset = as_columns(mean_at(gp.mean, X, () if t == 1 else (t,)))
    problem = newton.Problem(K, targets, or_ones(kept, n), offset)
    mode, curvature, info = newton.find_minimum(problem, gp.solver.tolerance)
    is_labelled = jnp.all((labels.index >= 0) | (problem.costs == 0))
    return problem, mode, curvature, reserve, info.require(is_labelled, Status.NOT_FINITE)


@jax.jit
def _log_marginal_likelihood(
    gp: LaplaceGP, X: PyTree, labels: Labels, kept: Array | None
) -> tuple[Array, Info]:
    problem, mode, curvature, reserve, info = _mode(gp, X, labels, kept)
    smooth = problem.multiply(mode.weights)
    f = smooth + problem.offset
    fit = jnp.sum(problem.costs * link.log_likelihoods(problem.targets, f))
    log_det = curvature.log_determinant(reserve, problem.K, f, problem.costs)
    value = fit - (jnp.sum(mode.weights * smooth) + log_det) / 2
    return info.guard(value, gp.solver.on_failure), info


@jax.jit
def _condition(gp: LaplaceGP, X: PyTree, labels: Labels, kept: Array | None) -> LaplacePosterior:
    problem, mode, curvature, reserve, info = _mode(gp, X, labels, kept)
    curvature = curvature.differentiable(reserve, problem.K, problem.latent(mode), problem.costs)
    weights, roots = info.guard((mode.weights, curvature.roots), gp.solver.on_failure)
    weights = weights[:, 0] if weights.shape[1] == 1 else weights
    expansion = KernelExpansion(gp.kernel, X, weights, info=info)
    curvature = curvature.replace(roots=roots)
    return LaplacePosterior(expansion, gp.mean, None, curvature, (), gp.solver.on_failure)
