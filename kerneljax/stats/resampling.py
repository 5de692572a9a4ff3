"""Many random subsets and permutations at once.

Each is one pass over the rows, vectorised over the draws: `jax.random.permutation` sorts, which on
a CPU would take longer than the test itself. The random bits go by rank among the kept rows, so
masked rows change nothing.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array


def random_bits(key: Array, rank: Array, draws: int) -> Array:
    """`draws` random words for each rank."""
    return jax.vmap(lambda i: jax.random.bits(jax.random.fold_in(key, i), (draws,), "uint32"))(rank)


def subsets(key: Array, kept: Array, size: Array, draws: int) -> Array:
    """`(n, draws)` booleans. Each column marks `size` of the kept rows, uniformly at random."""
    rank = jnp.cumsum(kept) - kept

    # Knuth's selection sampling: take a row with probability (still needed) / (still to come).
    def select(needed: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        is_kept, lots = row
        taken = is_kept & (lots < needed)
        return needed - taken, taken

    to_come = jnp.maximum(kept.sum() - rank, 1).astype("uint32")
    lots = random_bits(key, rank, draws) % to_come[:, None]
    return jax.lax.scan(select, jnp.full(draws, size, "uint32"), (kept, lots))[1]


def permutations(key: Array, n: int, size: Array, draws: int) -> Array:
    """`(n, draws)` indices. Each column shuffles the first `size` of `range(n)`."""
    rows, columns = jnp.arange(n, dtype="int32"), jnp.arange(draws)
    partners = random_bits(key, rows, draws) % (rows[:, None] + 1).astype("uint32")
    partners = jnp.where(rows[:, None] < size, partners.astype("int32"), rows[:, None])

    # The inside-out Fisher-Yates shuffle: row i goes to a random place, whose tenant moves to i.
    def insert(i: Array, order: Array) -> Array:
        order = order.at[i].set(order[partners[i], columns])
        return order.at[partners[i], columns].set(rows[i], unique_indices=True)

    return jax.lax.fori_loop(0, n, insert, jnp.zeros((n, draws), "int32"))
