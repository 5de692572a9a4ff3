"""Train a generator of scikit-learn's 8 x 8 digits by MMD alone. Writes mmd_generator.png."""

import equinox as eqx
import jax
import matplotlib.pyplot as plt
import optax
from sklearn.datasets import load_digits

import kerneljax as kj

digits = jax.numpy.asarray(load_digits().images / 16)
kernel = kj.MultiscaleRBF(kj.median_distance(digits) / 3)
generator = eqx.nn.MLP(8, 64, 128, 2, final_activation=jax.nn.sigmoid, key=jax.random.key(0))
optimizer = optax.adam(optax.cosine_decay_schedule(8e-3, 1000))


def generate(generator, key, n):
    return jax.vmap(generator)(jax.random.normal(key, (n, 8))).reshape(n, 8, 8)


@eqx.filter_jit
def step(generator, state, key):
    def loss(generator):
        noise_key, batch_key = jax.random.split(key)
        real = jax.random.choice(batch_key, digits, (256,))
        return kj.mmd2(kernel, generate(generator, noise_key, 256), real)

    value, gradient = eqx.filter_value_and_grad(loss)(generator)
    updates, state = optimizer.update(gradient, state)
    return eqx.apply_updates(generator, updates), state, value


state, losses = optimizer.init(eqx.filter(generator, eqx.is_array)), []
for key in jax.random.split(jax.random.key(1), 1000):
    generator, state, loss = step(generator, state, key)
    losses.append(float(loss))

figure, (real, fake, curve) = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
generated = generate(generator, jax.random.key(2), 64)
for axes, images, title in [(real, digits[:64], "real"), (fake, generated, "generated")]:
    framed = jax.numpy.pad(images, [(0, 0), (1, 1), (1, 1)]).reshape(8, 8, 10, 10)
    axes.imshow(framed.swapaxes(1, 2).reshape(80, 80), cmap="gray_r")
    axes.set(title=title, xticks=[], yticks=[])
curve.plot(losses, lw=0.5)
curve.set_yscale("symlog", linthresh=1e-3)
curve.set(title="unbiased MMD$^2$ of each batch", xlabel="step")
figure.savefig("mmd_generator.png", dpi=120)
print("wrote mmd_generator.png")
