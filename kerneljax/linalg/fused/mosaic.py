"""The Pallas Mosaic GPU kernel, for Hopper cards, that multiplies formulas by matrices.

A block of the grid keeps some rows in registers, while a warpgroup of its own streams the columns
through shared memory. Everything is held in the layout of the matrix units.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array

from kerneljax.core.arrays import is_traced
from kerneljax.linalg.fused.formula import Formula, NotFusableError, evaluate, leaves, nodes, pieces

# A matrix of up to _NARROW columns is so many weighted sums; a wider one goes to the matrix units.
_NARROW, _WIDEST, _SUMS_A_SWEEP = 4, 128, 16
_SHARED_BYTES = 220_000
# The hardware's quick forms of these have an absolute error only. Those of the rest are accurate.
_NEEDS_EXACT_MATH = {"log", "log1p", "tanh", "sin", "cos"}
_SWIZZLED = (gpu.TilingTransform((8, 64)), gpu.SwizzleTransform(128))

Product = tuple[Formula, Array]


class _Blocks(NamedTuple):
    """The rows of each of `groups` warpgroups, and the columns of a stage and of one evaluation."""

    groups: int
    height: int
    width: int
    chunk: int
    stages: int


def sweep(shape: tuple[int, int], products: list[Product]) -> list[Array]:
    """Each formula, of this shape, times its matrix."""
    wide = [(f, V) for f, V in products if V.shape[1] > _NARROW]
    sums = [(f, v) for f, V in products if V.shape[1] <= _NARROW for v in V.T]
    if any(V.shape[1] > _WIDEST for _, V in wide):
        raise NotFusableError("too many columns")
    vectors, matrices = [], []
    while sums or wide:
        some_vectors, some_matrices = _one_pass(shape, sums[:_SUMS_A_SWEEP], wide[:1])
        vectors, matrices = vectors + some_vectors, matrices + some_matrices
        sums, wide = sums[_SUMS_A_SWEEP:], wide[1:]
    return [
        matrices.pop(0)
        if V.shape[1] > _NARROW
        else jnp.stack([vectors.pop(0) for _ in range(V.shape[1])], axis=1)
        for _, V in products
    ]


def _blocks(vectors: int, depth: int, outputs: int) -> _Blocks:
    """The largest blocks that fit the registers and the shared memory.

    Each row has so many vectors and sums, features in inner products, and wide outputs.
    """
    if not depth and not outputs:
        return (
            _Blocks(2, 256, 256, 8, 2)
            if vectors <= 6
            else _Blocks(2, 128 if vectors <= 14 else 64, 128, 8, 2)
        )
    for height in (64,) if outputs or vectors > 8 else (128, 64):
        stages = (_SHARED_BYTES - 4 * height * depth) // (
            64 * (2 * depth + 6 * outputs + 4 * vectors)
        )
        if stages >= 2:
            return _Blocks(2, height, 64, 64, min(stages, 4))
    raise NotFusableError("too many features")


def _up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _padded(array: Array, *shape: int) -> Array:
    return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])


def _table(vectors: list[Formula], size: int, weights: list[Array]) -> Array:
    """Vectors as the rows of one float32 array. Padding repeats a real point, with no weight."""
    rows = [jnp.pad(v, (0, size - len(v)), "edge") for v in map(_as_float, vectors)]
    return jnp.stack([*rows, *(_padded(v, size) for v in weights)] or [jnp.zeros(size, "float32")])


def _as_float(leaf: Formula) -> Array:
    (array,) = leaf.operands
    is_integer = array.dtype == np.int32
    return lax.bitcast_convert_type(array, "float32") if is_integer else array.astype("float32")


def _as_own_type(leaf: Formula, value: Array) -> Array:
    dtype = leaf.operands[0].dtype
    if dtype == np.int32:
        return lax.bitcast_convert_type(value, dtype)
    return value != 0 if dtype == np.bool_ else value


def _one_pass(
    shape: tuple[int, int], sums: list[Product], wide: list[Product]
) -> tuple[list[Array], list[Array]]:
    formulas = [formula for formula, _ in sums + wide]
    found = leaves(formulas)
    found["scalar"] = [leaf for leaf in found["scalar"] if is_traced(leaf.operands)]
    depths = [_up(leaf.operands[0].shape[1], 64) for leaf in found["inner"]]
    outputs = [_up(V.shape[1], 8) for _, V in wide]
    vectors = max(len(found["rows"]), len(found["columns"])) + len(sums)
    blocks = _blocks(vectors, sum(depths), sum(outputs))
    bands = math.ceil(shape[0] / (blocks.groups * blocks.height))
    # Splitting the columns fills the card, and keeps the running sums short and so accurate.
    splits = max(min(1056 // bands, shape[1] // 1024), min(math.ceil(shape[1] / 2**17), 8))
    n, m = bands * blocks.groups * blocks.height, _up(shape[1], splits * blocks.width)

    def operand(array: Array, size: int, depth: int) -> Array:
        return jnp.pad(_padded(array, len(array), depth), ((0, size - len(array)), (0, 0)), "edge")

    inners = list(zip(found["inner"], depths, strict=True))
    arguments = (
        jnp.stack([*map(_as_float, found["scalar"]), np.float32(0)]),
        _table(found["rows"], n, []),
        [operand(leaf.operands[0], n, depth) for leaf, depth in inners],
        _table(found["columns"], m, [v for _, v in sums]),
        [operand(leaf.operands[1], m, depth) for leaf, depth in inners],
        [
            jnp.vstack(pieces(_padded(V.T, t, m), 3, jnp.bfloat16))
            for (_, V), t in zip(wide, outputs, strict=True)
        ],
    )
    results = gpu.kernel(
        functools.partial(_kernel, formulas, found, len(sums), blocks, m // splits // blocks.width),
        out_type=[
            jax.ShapeDtypeStruct(sizes, np.float32)
            for sizes in [(splits, n)] * len(sums) + [(splits, n, t) for t in outputs]
        ],
        scratch_types={
            "held": [
                gpu.SMEM((blocks.groups, blocks.height, depth), jnp.float16, transforms=_SWIZZLED)
                for depth in depths
            ],
            "arrived": gpu.Barrier(num_arrivals=max(len(depths), 1), num_barriers=blocks.groups),
        },
        grid=(splits, bands),
        grid_names=("split", "band"),
        num_threads=blocks.groups + 1,
        thread_name="group",
        kernel_name="kerneljax_sweep",
        compiler_params=gpu.CompilerParams(
            approx_math=not any(node.kind in _NEEDS_EXACT_MATH for node in nodes(formulas)),
            lowering_semantics=gpu.LoweringSemantics.Lane,
        ),
    )(*arguments)
    totals = [result.sum(axis=0)[: shape[0]] for result in results]
    matrices = [x[:, : V.shape[1]] for x, (_, V) in zip(totals[len(sums) :], wide, strict=True)]
    return totals[: len(sums)], matrices


def _kernel(
    formulas: list[Formula],
    found: dict[str, list[Formula]],
    n_sums: int,
    blocks: _Blocks,
    steps: int,
    *refs: Any,
    held: list[Any],
    arrived: Any,
) -> None:
    scalars, rows, lefts, columns, rights, matrices, *outputs = refs
    split, band, group = map(lax.axis_index, ("split", "band", "group"))
    own = pl.ds((band * blocks.groups + group) * blocks.height, blocks.height)
    shape, layout = (blocks.height, blocks.chunk), gpu.Layout.WGMMA
    resident: dict[Formula, Array] = {}

    def vector(ref: Any, axis: int) -> Array:
        return gpu.load(ref, layout=layout.reduce(1 - axis), optimized=False)  # pyright: ignore

    def spread(value: Array, *axes: int) -> Array:
        return gpu.layout_cast(lax.broadcast_in_dim(value, shape, axes), layout)

    def compute(run_stages: Callable[[list[Array]], list[Array]]) -> None:
        for left, shared in zip(lefts, held, strict=True):
            gpu.copy_gmem_to_smem(left.at[own], shared.at[group], arrived.at[group])
        resident.update((leaf, scalars[k]) for k, leaf in enumerate(found["scalar"]))
        resident.update((leaf, vector(rows.at[k, own], 0)) for k, leaf in enumerate(found["rows"]))
        if lefts:
            gpu.barrier_wait(arrived.at[group])
        zeros = [
            gpu.layout_cast(
                jnp.zeros((blocks.height, *output.shape[2:]), np.float32),
                layout if output.ndim == 3 else layout.reduce(1),
            )
            for output in outputs
        ]
        for output, total in zip(outputs, run_stages(zeros), strict=True):
            output[split, own] = total

    def stage(_: Any, columns: Any, rights: Any, matrices: Any, totals: list[Array]) -> list[Array]:
        def leaf(some: Any, node: Formula) -> Array:
            if node.kind == "inner":
                k = found["inner"].index(node)
                return _multiply(shape, [(held[k].at[group], rights[k])])
            if node.kind == "columns":
                value = spread(vector(columns.at[found["columns"].index(node), some], 1), 1)
            elif node.kind == "rows":
                value = spread(resident[node], 0)
            else:
                value = spread(resident[node] if node in resident else _as_float(node))
            return _as_own_type(node, value)

        sums: list[Any] = []
        products: list[Array] = []
        for start in range(0, blocks.width, blocks.chunk):
            some = pl.ds(start, blocks.chunk)
            values = evaluate(formulas, functools.partial(leaf, some))
            weights = (columns.at[len(found["columns"]) + k, some] for k in range(n_sums))
            terms = [x * spread(vector(w, 1), 1) for x, w in zip(values, weights, strict=False)]
            sums = list(map(lax.add, sums, terms)) if start else terms
            products = list(map(_times_pieces, values[n_sums:], matrices))
        gpu.commit_smem()  # orders these reads before the copy that will overwrite the stage
        return list(map(lax.add, totals, [x.sum(axis=1) for x in sums] + products))

    def columns_of(ref: Any, axis: int, **options: Any) -> Any:
        block = (blocks.width, ref.shape[1]) if axis == 0 else (ref.shape[0], blocks.width)
        return gpu.BlockSpec(block, lambda j: (split * steps + j, 0)[:: 1 - 2 * axis], **options)

    gpu.emit_pipeline_warp_specialized(
        stage,  # pyright: ignore
        grid=(steps,),
        in_specs=(
            columns_of(columns, 1),
            [columns_of(right, 0, transforms=_SWIZZLED) for right in rights],
            [columns_of(matrix, 1, transforms=_SWIZZLED) for matrix in matrices],
        ),
        max_concurrent_steps=blocks.stages,
        num_compute_wgs=blocks.groups,
        memory_registers=40 if blocks.groups == 2 else 32,
        wg_axis="group",
        compute_context=compute,
    )(columns, rights, matrices)


def _multiply(shape: tuple[int, int], pairs: list[tuple[Any, Any]]) -> Array:
    """The sum of `a @ b.T` on the matrix units."""

    def accumulate(total: Any) -> Array:
        for a, b in pairs:
            gpu.wgmma(total, a, b.transpose((1, 0)))
        return total[...]

    return pl.run_scoped(accumulate, gpu.WGMMAAccumulatorRef(shape, np.dtype("float32")))


def _times_pieces(x: Array, matrix: Any) -> Array:
    """`x @ V` to float32 accuracy, from three bfloat16 pieces of each. `matrix` has `V.T`'s."""
    t, parts = matrix.shape[0] // 3, []
    for _ in range(3):
        parts.append(x.astype(jnp.bfloat16))
        x -= parts[-1].astype(np.float32)
    smallest_first = [(2, 0), (1, 1), (0, 2), (1, 0), (0, 1), (0, 0)]
    pairs = [(parts[i], matrix.at[pl.ds(j * t, t)]) for i, j in smallest_first]
    return _multiply((x.shape[0], t), pairs)
