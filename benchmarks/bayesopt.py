"""Bayesian optimisation against BoTorch: the time of a step, and the regret that a run reaches.

Arguments pick the parts, "step" and "regret", and the problems; a number sets the seeds.
"""

import statistics
import sys
import warnings

import jax
import numpy as np
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin, Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood

import kerneljax as kj
from benchmarks.timing import duration, fact, header, once, row, seconds

# The function, the budget, and the size of the initial design that both sides share.
PROBLEMS = {"Branin": (Branin(), 40, 6), "Hartmann": (Hartmann(6), 60, 14)}


def evaluate(function, x):
    return float(function(torch.tensor(x)[None])[0])


def advanced(search, function, steps, seed):
    for _ in range(steps):
        x = search.ask(key=jax.random.key(seed))
        search = search.tell(x, evaluate(function, x))
    return search


def begun(function, budget, initial, seed):
    search = kj.BayesianOptimizer(function.bounds.T.numpy(), budget, n_initial=initial)
    return advanced(search, function, initial, seed)


def botorch_step(function, X, y):
    X, y, bounds = torch.tensor(X), -torch.tensor(y)[:, None], function.bounds
    model = SingleTaskGP(X, y, input_transform=Normalize(X.shape[1], bounds=bounds))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    acquisition = LogExpectedImprovement(model, y.max())
    return optimize_acqf(acquisition, bounds, 1, num_restarts=10, raw_samples=512)[0][0].numpy()


def time_steps(name, function, budget, initial):
    """Both sides step from the same data, at four stages of a run."""
    first, search = once(begun, function, budget, initial, 0)
    ours, theirs = [], []
    for _ in range(4):
        search = advanced(search, function, (budget - initial - 1) // 4, 0)
        ours.append(seconds(advanced, search, function, 1, 0, budget=0.2)[0])
        theirs.append(seconds(botorch_step, function, search.X, search.y, budget=0.3)[0])
    peers = {"BoTorch": statistics.mean(theirs)}
    row(f"{name}, a step", statistics.mean(ours), peers, 5, f"{duration(first)} to compile")


def compare_regrets(name, function, budget, initial, seeds):
    regrets = []
    for seed in range(seeds):
        torch.manual_seed(seed)
        search = begun(function, budget, initial, seed)
        X, y = search.X, search.y
        while len(y) < budget:
            x = botorch_step(function, X, y)
            X, y = np.vstack([X, x]), np.append(y, evaluate(function, x))
        ours = advanced(search, function, budget - initial, seed).best[1]
        regrets.append(np.array([ours, y.min()]) - function.optimal_value)
    (ours, theirs), wins = np.median(regrets, axis=0), sum(a <= b for a, b in regrets)
    note = f"BoTorch {theirs:.2g}; lower on {wins} of {seeds} seeds"
    fact(f"{name}, median regret after {budget}", f"{ours:.2g}", "no worse", note)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")  # BoTorch reports each restart of its optimisers
    parts = [word for word in sys.argv if word in ("step", "regret")] or ["step", "regret"]
    seeds = next((int(word) for word in sys.argv[1:] if word.isdigit()), 20)
    header("Bayesian optimisation with log expected improvement, float64")
    torch.set_num_threads(1)  # at this size, more only wait for each other
    for name in [word for word in sys.argv if word in PROBLEMS] or PROBLEMS:
        problem = PROBLEMS[name]
        if "step" in parts:
            time_steps(name, *problem)
        if "regret" in parts:
            compare_regrets(name, *problem, seeds)
