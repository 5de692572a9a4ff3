"""Find splice sites in DNA with string kernels, and let an SVM choose among them.

The sequences are simulated: a donor site is a noisy copy of a motif, at a place that varies.
Writes splice_sites.png.
"""

import matplotlib.pyplot as plt
import numpy as np

import kerneljax as kj

rng = np.random.default_rng(0)
MOTIF, LENGTH = "CAGGTAAGT", 40


def sequence(has_site):
    bases = rng.choice([*"ACGT"], LENGTH)
    if has_site:
        start, kept = rng.integers(LENGTH - len(MOTIF)), rng.random(len(MOTIF)) < 0.92
        bases[start : start + len(MOTIF)][kept] = np.array([*MOTIF])[kept]
    return "".join(bases)


labels = rng.random(800) < 0.5
sequences = kj.encode_strings(map(sequence, labels))
kernels = {
    "2-mers": kj.Spectrum(2),
    "5-mers": kj.Spectrum(5),
    "gapped 4-mers": kj.Subsequence(4, decay=0.3),
}
# Learning the weights takes many fits, so each matrix is computed once. Inputs are then its rows.
mixture = kj.WeightedSum(kj.Precomputed(k.normalize()(sequences)) for k in kernels.values())
(X, X_test), (y, y_test) = np.split(np.arange(800), 2), np.split(labels, 2)
model = kj.learn_kernel_weights(kj.SVC(mixture), X, y).params
f = model.fit(X, y)
accuracy, scores = np.mean(f.predict(X_test) == y_test), f(X_test)
print(f"Test accuracy {accuracy:.1%}, with weights {model.kernel.weights}")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
left.bar(list(kernels), model.kernel.weights)
left.set(ylabel="learned weight")
right.hist([scores[~y_test], scores[y_test]], 20, label=["no site", "site"])
right.set(xlabel="score on new sequences", title=f"accuracy {accuracy:.0%}")
right.legend()
figure.savefig("splice_sites.png", dpi=120)
print("wrote splice_sites.png")
