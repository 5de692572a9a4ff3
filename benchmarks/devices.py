"""The memory of one device among 1, 4 and 16, as compiled: `python -m benchmarks.devices`."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import kerneljax as kj

N, D, M = 2**19, 16, 128


def main():
    jax.config.update("jax_num_cpu_devices", 16)
    key, Z = jax.random.key(0), np.random.default_rng(0).normal(size=(M, D))
    fit = lambda model, X, y: model.fit(X, y).weights.sum()
    methods = {
        "matvec": lambda k, X, y: (k.matvec(X, X, y) ** 2).sum(),
        "mmd2": lambda k, X, y: kj.mmd2(k, X, X + y[:, None]),
        "hsic": lambda k, X, y: kj.hsic(k, k, X, y),
        "GP with CG": lambda k, X, y: kj.GP(k, solver=kj.CG(rank=M)).loss(X, y, key=key),
        "Falkon": lambda k, *data: fit(kj.KernelRidge(k, solver=kj.Falkon(M)), *data),
        "ridge on features": lambda k, *data: fit(
            kj.KernelRidge(kj.fourier_features(k, M, input_dim=D, key=key)), *data
        ),
        "SparseGP": lambda k, X, y: kj.SparseGP(k, Z).elbo(X, y),
    }
    print("| MiB a device | 1 device | 4 | 16 |\n|---|---|---|---|")
    for name, method in methods.items():
        print(f"| {name} | {' | '.join(f'{mebibytes(method, p):.0f}' for p in (1, 4, 16))} |")


def mebibytes(method, n_devices):
    rows = NamedSharding(Mesh(jax.devices("cpu")[:n_devices], "rows"), PartitionSpec("rows"))
    data = (jax.ShapeDtypeStruct(shape, "float32", sharding=rows) for shape in [(N, D), (N,)])
    step = jax.jit(jax.value_and_grad(method, (0, 1)))
    used = step.lower(kj.RBF(4.0), *data).compile().memory_analysis()
    return (
        used.temp_size_in_bytes + used.argument_size_in_bytes + used.output_size_in_bytes
    ) / 2**20


if __name__ == "__main__":
    main()
