"""What every kernel is, and what can be done with it."""

import abc
import numbers
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from kerneljax.core.arrays import at_full_precision, float_dtype, is_traced, weighted_mean
from kerneljax.core.inputs import Rows, as_rows, as_values, check_same_features
from kerneljax.core.module import Fixed, Module, is_numeric
from kerneljax.kernels.admission import admit
from kerneljax.kernels.pairs import AllPairs, MatchedPairs, Need, Pairs, Points
from kerneljax.linalg import stored, tiles

if TYPE_CHECKING:
    from kerneljax.kernels import algebra


class DataScale(NamedTuple):
    """What `Kernel.scaled_to` is told about the data.

    Attributes:
        X: the inputs.
        weights: one for each row; zero for a masked one.
        variance: the mean of `k(x, x)` to aim for.
        reach: the lengthscale to aim for, as a fraction of the inputs' spread.
    """

    X: PyTree
    weights: Array
    variance: Array
    reach: Array

    def mean_diagonal(self, kernel: "Kernel") -> Array:
        """The mean of `k(x, x)`, or 1 if that is not positive."""
        mean = weighted_mean(kernel.variances(self.X), self.weights)
        return jnp.where(mean > 0, mean, 1)


class Kernel(Module):
    """A positive semi-definite function of two points. To write one, declare fields and `pair`.

    >>> class Brownian(kj.Kernel):
    ...     rate: jax.Array = kj.positive()
    ...     def pair(self, x, y):
    ...         return self.rate * jnp.minimum(x, y).prod()
    >>> print(Brownian(2.0)([1, 3]))
    [[2. 2.]
     [2. 6.]]
    """

    __array_ufunc__ = None  # so that a NumPy scalar times a kernel reaches __rmul__

    @abc.abstractmethod
    def pair(self, x: Any, y: Any) -> Array:
        """The scalar `k(x, y)` for two single points."""

    def __call__(self, X: Any, Y: Any = None) -> Array:
        """The matrix of `k(X[i], Y[j])`, `(n, m)`. Without `Y`, that of `X` with itself.

        `X` is `(n, d)`, `(n,)` for one feature, or any inputs with a leading axis that the kernel
        takes. O(n m) time and memory.
        """
        if Y is None:
            rows = as_rows(X)
            return _matrix(admit(self, rows), rows.values, None)
        kernel, rows, columns = self._admit_both(X, Y)
        return _matrix(kernel, rows.values, columns.values)

    def diag(self, X: Any) -> Array:
        """`k(X[i], X[i])`, `(n,)`, in O(n)."""
        rows = as_rows(X)
        return _matched(admit(self, rows), rows.values, None)

    def matvec(self, X: Any, Y: Any, v: Any) -> Array:
        """`k(X, Y) @ v` for `v` of shape `(m,)` or `(m, t)`.

        O(n m) time and O(n + m) memory, for the gradient too.

        >>> print(kj.Linear().matvec([1, 2], [1, 2, 3], [1, 0, 1]))
        [4. 8.]
        """
        kernel, rows, columns = self._admit_both(X, Y)
        return matvec(kernel, rows.values, columns.values, as_values(v, "v", columns))

    def _admit_both(self, X: Any, Y: Any) -> tuple[Self, Rows, Rows]:
        rows, columns = as_rows(X), as_rows(Y, "Y")
        check_same_features(columns, rows.values, "X", rows.columns)
        return admit(self, rows, columns), rows, columns

    # Hooks, for kernels that can do better than the defaults.

    def prepare(self, X: PyTree) -> PyTree:
        """Work done once a point rather than once a pair: a pytree with one row for each input."""
        return None

    def evaluate(self, pairs: Pairs) -> Array:
        """The kernel on many pairs at once, of shape `pairs.shape`. By default it maps `pair`."""

        def scalar(x: PyTree, y: PyTree) -> Array:
            value = jnp.asarray(at_full_precision(self.pair)(x, y), float_dtype())
            if value.size != 1:
                raise ValueError(
                    f"{type(self).__name__} must give a scalar for a pair of points, but gave "
                    f"shape {value.shape}. Sum or multiply over the features."
                )
            return value.reshape(())

        return pairs.map(scalar)

    @property
    def has_kink(self) -> bool:
        """Whether it has no second derivative at zero distance, so that its draws have no first."""
        return False

    def needs(self) -> tuple[Need, ...]:
        """The parts of this kernel that could share the distances between its inputs."""
        return ()

    def scaled_to(self, scale: DataScale) -> Self:
        """A start for `tune` that suits the data. Use `retune`, which spares fixed values."""
        return self

    def spectrum(self, key: Array, n: int, input_dim: int) -> Array:
        """`(n, input_dim)` random frequencies w, with `k(x, y) = k(x, x) E cos(w.(x - y))`.

        A stationary kernel that defines this has Fourier features and pathwise draws. For a given
        key the frequencies should be smooth in the parameters, so that gradients flow.

        >>> w = kj.RBF([2.0, 0.5]).spectrum(jax.random.key(0), 10_000, 2)
        >>> print(np.round(w.std(0), 1))
        [0.5 2. ]
        """
        raise self._no_spectrum()

    def _no_spectrum(self) -> TypeError:
        return TypeError(
            f"{type(self).__name__} has no spectrum to draw Fourier features from. Use Nystrom "
            "features, kj.nystrom_features, which take any kernel. If the kernel is stationary, "
            "you can define its method spectrum."
        )

    def find(self, name: str) -> "Kernel | None":
        """The additive component called `name`, if there is one."""
        return None

    # What models call, on checked inputs.

    def points(self, X: PyTree) -> Points:
        """The inputs with their `prepare` done, as the methods below take them."""
        return Points(X, self.prepare(X))

    def tile(self, a: Points, b: Points, same: Array | bool = False) -> Array:
        """A block of the kernel matrix. `same` says that `a` is `b`."""
        return self.evaluate(AllPairs(a, b, self.needs(), same=same))

    def strict_tile(self, a: Points, b: Points, same: Array | bool = False) -> Array:
        """A tile of a matrix that will be inverted, which magnifies rounding."""
        return self.evaluate(AllPairs(a, b, self.needs(), strict=True, same=same))

    def diagonal(self, a: Points, b: Points | None = None) -> Array:
        """`k(a[i], b[i])` for each row; without `b`, `k(a[i], a[i])`."""
        return self.evaluate(MatchedPairs(a, a if b is None else b))

    def variances(self, X: PyTree) -> Array:
        """`k(x, x)` for each row."""
        return self.diagonal(self.points(X))

    # The algebra.

    def __add__(self, other: Any) -> "Kernel":
        if isinstance(other, numbers.Real) and other == 0:  # how Python's sum starts
            return self
        return _algebra().add(self, other) if _is_operand(other) else NotImplemented

    def __radd__(self, other: Any) -> "Kernel":
        if isinstance(other, numbers.Real) and other == 0:
            return self
        return _algebra().add(other, self) if _is_operand(other) else NotImplemented

    def __mul__(self, other: Any) -> "Kernel":
        return _algebra().multiply(self, other) if _is_operand(other) else NotImplemented

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "Kernel":
        return self * (1 / other) if is_numeric(other) else NotImplemented

    def __pow__(self, exponent: int) -> "algebra.Power":
        return _algebra().Power(self, exponent)

    def exp(self) -> "algebra.Exp":
        """`exp(k(x, y))`.

        >>> print(f"{kj.Linear().exp().pair(2, 0.5):.4f}")
        2.7183
        """
        return _algebra().Exp(self)

    def normalize(self) -> "algebra.Normalized":
        """`k(x, y) / sqrt(k(x, x) k(y, y))`; zero at a point where `k(x, x)` is.

        >>> print(f"{kj.Linear().normalize().pair([2, 0], [3, 4]):.1f}")
        0.6
        """
        return _algebra().Normalized(self)

    def modulate(self, function: Callable[[Any], Any]) -> "algebra.Modulated":
        """`f(x) k(x, y) f(y)`, for a function from one point to a scalar.

        >>> float(kj.Constant(2.0).modulate(lambda x: x[0]).pair(3, 5))
        30.0
        """
        return _algebra().Modulated(self, function)

    def warp(self, function: Callable[[Any], Any]) -> "algebra.Warped":
        """`k(f(x), f(y))`, for a function of one point. If it is a module, its arrays train.

        >>> float(kj.Linear().warp(lambda x: x**2).pair(2, 3))
        36.0
        """
        return _algebra().Warped(self, function)

    def select(self, columns: Any) -> "algebra.Selected":
        """`k` on some columns of the inputs, or on one entry of tuple or dict inputs.

        >>> float(kj.Linear().select([0, 2]).pair([1, 9, 2], [3, 9, 4]))
        11.0
        """
        return _algebra().Selected(self, columns)

    def component(self, name: str) -> "Kernel":
        """The part of a named `Sum`, with any scaling, warping or factors around that sum.

        >>> (3.0 * kj.Sum(line=kj.Linear(), rest=kj.RBF())).component("line")
        Scaled(kernel=Linear(), scale=3)
        """
        if (found := self.find(name)) is None:
            raise KeyError(f"No component is named {name!r} in {self!r}.")
        return found


class TileKernel(Kernel):
    """A kernel that defines `evaluate`, on whole tiles, and gets `pair` from it.

    One formula serves both a tile and a diagonal, because `pairs` gives a number for each pair:
    from `inner(u, v)` of vectors, `spread(u, v)` of numbers, `squared_distances(lengthscale)` or
    `sum_of_terms(term, weights)`. `pairs.prepared()` has the results of `prepare` for both sides.

    >>> class Fourier(kj.TileKernel):
    ...     def prepare(self, X):
    ...         return jnp.hstack([jnp.cos(X), jnp.sin(X)])
    ...     def evaluate(self, pairs):
    ...         return pairs.inner(*pairs.prepared())
    >>> print(f"{Fourier().pair(1, 3):.4f}")  # cos(2)
    -0.4161
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if "pair" in cls.__dict__:
            raise TypeError(
                f"{cls.__name__} overrides pair, which its base class would not use for matrices. "
                "Subclass kj.Kernel, and hold the other kernel as a field."
            )
        super().__init_subclass__(**kwargs)

    @abc.abstractmethod
    def evaluate(self, pairs: Pairs) -> Array:
        """The kernel on many pairs at once, of shape `pairs.shape`."""

    def pair(self, x: Any, y: Any) -> Array:
        first, second = as_rows(_one_row(x), "x"), as_rows(_one_row(y), "y")
        check_same_features(second, first.values, "x", None)
        return _matched(admit(self, first, second), first.values, second.values, scalar=True)


def check_kernel_type(kernel: Any, name: str = "kernel") -> None:
    if hasattr(kernel, "as_kernel"):
        raise TypeError(f"{name} must be a kernel, but is a feature map. Pass its .as_kernel().")
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"{name} must be a kernel, such as kj.RBF() or kj.Custom(function), not {kernel!r}."
        )


def check_choice(value: Any, name: str, *choices: Any) -> None:
    if value not in choices:
        *others, last = map(repr, choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")


def all_parts(kernel: Kernel) -> Iterator[Kernel]:
    """The kernel, and every kernel inside it."""
    yield kernel
    is_part = lambda node: node is not kernel and isinstance(node, Kernel)  # noqa: E731
    for part in filter(is_part, jax.tree.leaves(kernel, is_leaf=is_part)):
        yield from all_parts(part)


def check_no_kink(kernel: Kernel, user: str, instead: str) -> None:
    """Raise unless the kernel called `user` can differentiate every part of `kernel`."""
    for part in all_parts(kernel):
        if part.has_kink:
            raise ValueError(
                f"A {user} kernel needs a differentiable base, but {part!r} has a kink at zero "
                f"distance. Use {instead}."
            )


def _algebra() -> Any:
    from kerneljax.kernels import algebra  # which imports this module

    return algebra


def _is_operand(other: Any) -> bool:
    return isinstance(other, Kernel | Fixed) or is_numeric(other)


def _one_row(point: Any) -> Any:
    """A single point as inputs of one row. A tuple of plain numbers is a vector, not parts."""
    if isinstance(point, Module | dict) or (isinstance(point, tuple) and not is_numeric([*point])):
        return jax.tree.map(_one_row, point, is_leaf=lambda node: isinstance(node, list))
    if isinstance(point, tuple) and is_traced(point):
        return tuple(map(_one_row, point))
    return point[None] if isinstance(point, jax.Array) else [point]


@jax.jit
def _matrix(kernel: Kernel, X: PyTree, Y: PyTree | None) -> Array:
    if Y is None:
        return stored.matrix_of(kernel.strict_tile, kernel.points(X))
    tile = jax.tree_util.Partial(type(kernel).strict_tile, kernel)
    return stored.cross_matrix(tile, kernel.points(X), kernel.points(Y))


@jax.jit(static_argnames="scalar")
def _matched(kernel: Kernel, X: PyTree, Y: PyTree | None, scalar: bool = False) -> Array:
    values = kernel.diagonal(kernel.points(X), None if Y is None else kernel.points(Y))
    return values[0] if scalar else values


@jax.jit
def matvec(kernel: Kernel, X: PyTree, Y: PyTree, v: Array) -> Array:
    """`Kernel.matvec` on checked inputs."""
    return tiles.matvec(kernel.tile, kernel.points(X), kernel.points(Y), v)
