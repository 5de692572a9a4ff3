"""The fit to rows that stay on the host, as in a memory-mapped file."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from kerneljax.core import progress
from kerneljax.core.arrays import as_columns, float_dtype, n_rows, or_ones, safe_divide
from kerneljax.core.failure import Info, Status
from kerneljax.core.inputs import as_rows, as_values, as_weights
from kerneljax.features.landmarks import uniform_ranks
from kerneljax.kernels.admission import admit
from kerneljax.linalg import cg
from kerneljax.linalg.products import dot
from kerneljax.models.expansion import KernelExpansion
from kerneljax.models.falkon.centres import Sample, choose_centres, sample_size
from kerneljax.models.falkon.solver import Falkon
from kerneljax.models.falkon.system import (
    Design,
    Preconditioner,
    centred,
    is_final,
    noises,
    targets,
)


def fit_from_host(
    model: Any, X: np.ndarray, y: Any, sample_weight: Any, mask: Any, key: Array | None
) -> KernelExpansion:
    """A loop on the host hands the device one chunk of rows at a time."""
    solver, n = model.solver, len(X)
    per_row = {"y": y, "sample_weight": sample_weight, "mask": mask}
    for name, values in per_row.items():
        per_row[name] = values = None if values is None else np.asanyarray(values)
        shape = () if values is None else values.shape
        if (name == "y" or values is not None) and shape[:1] != (n,):
            raise ValueError(f"{name} has shape {shape} but X has shape {X.shape}.")
    size = max(1, solver.chunk_bytes // max(1, X[:1].nbytes))

    def chunks(check: bool = False) -> Iterator[tuple[PyTree, Array, Array]]:
        for start in progress.bar(range(0, max(n, 1), size), unit="chunk"):
            part, label = slice(start, start + size), f"[{start}:{min(start + size, n)}]"
            y, weights, mask = (None if v is None else v[part] for v in per_row.values())
            # Casting first spares the study of what the cast loses, which is needed only once.
            rows = as_rows(X[part] if check else X[part].astype(float_dtype()), f"X{label}", mask)
            if check:
                admit(model.kernel, rows)
            weights = as_weights(weights, f"sample_weight{label}", rows)
            weights = or_ones(weights, rows.n)
            yield rows.values, weights, as_columns(as_values(y, f"y{label}", rows))

    def over_chunks(term: Callable[..., Array], check: bool = False) -> Array:
        # Waiting for each chunk keeps the next ones from piling up on the device.
        parts = (np.asarray(term(*chunk), np.float64) for chunk in chunks(check))
        return jnp.asarray(sum(parts), float_dtype())

    sums = over_chunks(lambda X, weights, Y: dot(weights, targets(Y, jnp.zeros(()))), check=True)
    total, level = sums[-1], safe_divide(sums[:-1], sums[-1]) * model.fit_intercept
    Info.of().require(total != 0, Status.TOO_FEW_ROWS).deliver(None)
    rows, kept = _sampled(n, per_row["sample_weight"], per_row["mask"], solver.n_centers, key)
    drawn = as_rows(X[rows])
    # What the cast does to the targets is judged on rows from all over, not on one chunk's.
    as_values(np.asanyarray(per_row["y"])[rows], "y", drawn)
    kernel, sample = admit(model.kernel, drawn), Sample(drawn.values, kept)
    centres = choose_centres(kernel, sample, solver.n_centers, key)
    design = Design(kernel, centres.X, jnp.zeros_like(centres.kept))
    sums = over_chunks(lambda X, weights, Y: design.sums(X, weights, targets(Y, level), None))
    design, rhs = centred(model, design, sums, total)

    def products(a: Array, share: Array) -> Array:
        return over_chunks(lambda X, weights, Y: design.sums(X, weights, Y - level, a, share))

    def attempt(noise: float) -> tuple[Preconditioner, cg.State]:
        problem = kernel, centres, sample, total, model.penalty, design.mean
        B = Preconditioner.of(*problem, jnp.asarray(noise))
        state = _begin(solver, B.reduce(rhs))
        with progress.bar(unit="step") as bar:
            while state.is_running:
                state = _advance(solver, state, B.product(products, state))
                bar.update()
        return B, state

    B, state = attempt(noises()[0])
    for noise in noises()[1:]:
        B, state = (B, state) if is_final(state) else attempt(noise)
    info, outputs = B.report(state, total), np.shape(per_row["y"])[1:]
    a = B.weights(state.solution)
    info.deliver(None, solver.on_failure)
    shaped = a.reshape(n_rows(a), *outputs), (level - dot(design.mean, a)).reshape(outputs)
    return KernelExpansion(kernel, centres.X, *shaped, info)


def _sampled(
    n: int, weights: Any, mask: Any, m: int, key: Array | None
) -> tuple[np.ndarray, Array]:
    """The rows that `Falkon.sample` would choose, and their flags."""
    kept = None
    if weights is not None or mask is not None:
        flags = [np.ravel(values) > 0 for values in (weights, mask) if values is not None]
        kept = np.flatnonzero(np.logical_and.reduce(flags))
    count = jnp.asarray(n if kept is None else len(kept))
    ranks, is_real = uniform_ranks(count, sample_size(m, n), key)
    return np.asarray(ranks) if kept is None else kept[ranks], is_real.astype(float_dtype())


@jax.jit
def _begin(solver: Falkon, rhs: Array) -> cg.State:
    return solver.iteration().begin(rhs)


@jax.jit
def _advance(solver: Falkon, state: cg.State, product: Array) -> cg.State:
    return solver.iteration().advance(state, product)
