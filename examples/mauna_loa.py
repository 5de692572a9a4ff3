"""Forecast the Mauna Loa CO2 record with the kernel of Rasmussen & Williams (2006, 5.4.3).

The data are Keeling & Whorf's, as statsmodels ships them. Writes mauna_loa.png.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import co2

import kerneljax as kj

# The trend's variance is 100,000 times the noise, which is more than float32 can resolve.
jax.config.update("jax_enable_x64", True)

monthly = co2.load_pandas().data["co2"].resample("MS").mean().dropna()
year = (monthly.index.year + (monthly.index.month - 0.5) / 12).to_numpy()
ppm = monthly.to_numpy()

kernel = kj.Sum(
    trend=50.0**2 * kj.RBF(50.0),
    seasonal=2.0**2 * kj.RBF(100.0) * kj.Periodic(1.0, period=kj.fixed(1.0)),
    irregular=0.5**2 * kj.RationalQuadratic(1.0, alpha=1.0),
    weather=0.2**2 * kj.RBF(0.1),
)
result = kj.tune(kj.GP(kernel, noise_variance=0.2**2, mean=ppm.mean()), year, ppm)
print(kj.parameter_table(result.params))
print(f"log marginal likelihood {-result.loss:.2f} after {result.info.steps} steps")

posterior = result.params.condition(year, ppm)
grid = np.arange(1958, 2022, 1 / 24)


def plot_band(axes, mean, variance, title):
    spread = 1.96 * np.sqrt(variance)
    axes.fill_between(grid, mean - spread, mean + spread, alpha=0.3, lw=0, label="95% interval")
    axes.plot(grid, mean, lw=0.7, label="mean")
    axes.set(title=title, ylabel="ppm")


figure, panels = plt.subplot_mosaic(
    [["all", "all"], ["all", "all"], ["trend", "seasonal"], ["irregular", "weather"]],
    figsize=(10, 8),
    layout="constrained",
)
forecast = posterior.mean_and_variance(grid, include_noise=True)
plot_band(panels["all"], *forecast, "CO$_2$ at Mauna Loa, and a 20-year forecast")
panels["all"].plot(year, ppm, "k.", markersize=2, label="monthly means")
panels["all"].legend(loc="upper left")
for name in kernel.names:
    plot_band(panels[name], *posterior.component(name).mean_and_variance(grid), name)
panels["seasonal"].set_xlim(1998, 2006)
figure.savefig("mauna_loa.png", dpi=120)
print("wrote mauna_loa.png")
