"""How a computation says that it failed: by raising if it can, and by NaN if it cannot."""

import enum
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from kerneljax.core.arrays import USE_X64, float_dtype, is_single, is_traced, nan_unless
from kerneljax.core.fields import data
from kerneljax.core.module import Module, describe
from kerneljax.core.progress import wait_for

OnFailure = Literal["raise", "keep"]
# The largest estimated relative error of a result that is still handed out.
TRUSTED_ERROR = 3e-3


class NumericalError(ArithmeticError):
    """No trustworthy result could be computed. The message gives the cause and the remedy."""


class ConvergenceWarning(UserWarning):
    """An optimiser returned its best point, which may not be a minimum."""


class Status(enum.IntEnum):
    """Why a computation failed; `Info.message` has it in words."""

    OK = 0
    NOT_FINITE = enum.auto()
    NOT_POSITIVE_DEFINITE = enum.auto()
    ILL_CONDITIONED = enum.auto()
    CANCELLATION = enum.auto()
    TOO_FEW_ROWS = enum.auto()
    OUT_OF_STEPS = enum.auto()
    STALLED = enum.auto()
    INSEPARABLE = enum.auto()
    SINGLE_CLASS = enum.auto()
    INDEFINITE_KERNEL = enum.auto()
    KERNELS_DIFFER = enum.auto()
    NEGATIVE_AFFINITY = enum.auto()
    DISCONNECTED = enum.auto()
    NO_ROOM = enum.auto()
    UNRESOLVED = enum.auto()
    CROWDED = enum.auto()


_MESSAGES = {
    Status.OK: "Succeeded.",
    Status.NOT_FINITE: (
        "The computation met NaN or infinity in {dtype}. Check that the kernel or loss is finite "
        "on these inputs, and centre or scale them if it overflows or they are far out.{x64}"
    ),
    Status.NOT_POSITIVE_DEFINITE: (
        "The kernel matrix is not positive definite in {dtype}. Raise the noise variance or "
        "penalty, and test a custom kernel with kj.testing.check_kernel.{x64}"
    ),
    Status.ILL_CONDITIONED: (
        "The kernel matrix is too ill-conditioned for {dtype}. Raise the noise variance or "
        "penalty.{x64}"
    ),
    Status.CANCELLATION: (
        "The kernel is so nearly constant on these points that the result is lost to rounding in "
        "{dtype}. Shorten any lengthscale, centre the inputs, or lower an SVM's C.{x64}"
    ),
    Status.CROWDED: (
        "The inducing points are so close, for this kernel, that the jitter which {dtype} needs "
        "would change the result. Let the model choose them, by passing their number, or raise "
        "the noise variance.{x64}"
    ),
    Status.NO_ROOM: "No masked rows are left for the new ones. Reserve more, or pass grow=True.",
    Status.UNRESOLVED: (
        "The kernel's variance, or C, is so large that this classifier is lost to rounding in "
        "{dtype}. Lower it, or centre and scale the inputs.{x64}"
    ),
    Status.TOO_FEW_ROWS: "The mask or the weights leave too few rows.",
    Status.OUT_OF_STEPS: "Not converged after {steps} steps. Raise max_steps, or scale the inputs.",
    Status.INSEPARABLE: "No hard margin was found between the classes. Pass a finite C.",
    Status.SINGLE_CLASS: "The rows that count hold one class only; a classifier needs two.",
    Status.INDEFINITE_KERNEL: (
        "The kernel is not positive semi-definite on these points, so the problem is not convex. "
        "Test it with kj.testing.check_kernel."
    ),
    Status.KERNELS_DIFFER: (
        "The devices that share a batch hold different kernels. Give them the same parameters, "
        "and take a bandwidth from all the rows, not from one device's."
    ),
    Status.NEGATIVE_AFFINITY: (
        "The kernel is negative for some pairs of points, so it cannot weigh the edges of a graph. "
        "Use one that is not, such as kj.RBF."
    ),
    Status.DISCONNECTED: (
        "In {dtype}, the kernel's graph has a point with no neighbour, or more separate pieces "
        "than the components or clusters can tell apart. Lengthen any lengthscale, ask for more "
        "of them, or mask the outliers.{x64}"
    ),
    Status.STALLED: (
        "No further progress was possible after {steps} steps, though this is no minimum: the "
        "loss may be noisy, not smooth, or NaN nearby, as at an ill-conditioned matrix.{x64}"
    ),
}


class Info(Module):
    """The report on a solve. What does not apply to the method is None.

    Attributes:
        ok: whether the result can be trusted.
        steps: the iterations taken.
        residual: what the stopping rule measured at the end.
        jitter: what was added to the diagonal to factorise it, relative to its mean.
        floor: the least noise that `tune` allows, relative to the mean diagonal, if it got there.
    """

    # Counts and codes are floats, because integer leaves would break `jax.grad` of a fitted model.
    code: Array = data()
    count: Array | None = data(None)
    residual: Array | None = data(None)
    jitter: Array | None = data(None)
    floor: Array | None = data(None)

    @classmethod
    def of(cls, steps: ArrayLike | None = None, **figures: ArrayLike) -> "Info":
        """A report of success, which `require` can then revoke."""
        values = {"code": Status.OK.value, "count": steps, **figures}
        as_figure = lambda x: jax.lax.stop_gradient(jnp.asarray(x, float_dtype()))  # noqa: E731
        return cls(**jax.tree.map(as_figure, values))

    def require(self, condition: ArrayLike, otherwise: Status | Array) -> "Info":
        """Record a failure unless `condition` holds. The first failure stands."""
        code = otherwise.value if isinstance(otherwise, Status) else otherwise
        failed = self.ok & ~jnp.asarray(condition)
        return self.replace(code=jnp.where(failed, code, self.code).astype(self.code.dtype))

    def also(self, other: "Info") -> "Info":
        """Record the failure of `other`, if it has one and this has none."""
        return self.require(other.ok, other.code)

    def worst(self) -> "Info":
        """One report for a stack of them: the first failure, and the largest figures."""
        first = self.code.ravel()[jnp.argmax(self.code.ravel() > 0)]
        return jax.tree.map(jnp.max, self).replace(code=first)

    @property
    def ok(self) -> Array:
        return self.code == Status.OK.value

    @property
    def steps(self) -> Array | None:
        return None if self.count is None else self.count.astype(int)

    @property
    def status(self) -> Status:
        """The first failure, of any member if this is a batch."""
        return Status(int(next((code for code in np.asarray(self.code).flat if code), 0)))

    @property
    def message(self) -> str:
        x64 = f" {USE_X64}" if is_single() else ""
        return _MESSAGES[self.status].format(dtype=self.code.dtype, x64=x64, steps=self.steps)

    def guard[T](self, values: T, on_failure: OnFailure = "raise") -> T:
        """`values`, turned to NaN along with their gradients if the computation failed."""
        return values if on_failure == "keep" else nan_unless(self.ok, values)

    def deliver[T](self, result: T, on_failure: OnFailure = "raise") -> T:
        """Hand `result` to the user: raise instead if it failed and no transform is under way."""
        if on_failure == "raise" and not is_traced((self, result)):
            wait_for(self.code)
            if self.status != Status.OK:
                raise NumericalError(self.message)
        return result

    def deliver_number(
        self, value: Array, return_info: bool, on_failure: OnFailure = "raise"
    ) -> Any:
        """Like `deliver`, for functions with a `return_info` argument."""
        return self.deliver((value, self) if return_info else value, on_failure)

    def __repr__(self) -> str:
        if is_traced(self) or self.code.ndim:
            figures = [f"ok={describe(self.ok.astype(int))}"]
        else:
            figures = ["ok=True" if self.ok else f"ok=False, status={self.status.name}"]
        for name in ("steps", "residual", "jitter", "floor"):
            if (value := getattr(self, name)) is not None:
                figures.append(f"{name}={describe(value)}")
        return f"Info({', '.join(figures)})"


def check_on_failure(on_failure: str) -> None:
    if on_failure not in ("raise", "keep"):
        raise ValueError(f'on_failure must be "raise" or "keep", not {on_failure!r}.')
