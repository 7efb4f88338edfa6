"""Draw the README's figure: a sweep from one eight-schools fit, against quadrature.

Run `python -m benchmarks.readme_figure` from the repository's root.
"""

import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import bise_ppl as bise
from problems import SIGMA, Schools, Y, eight_schools, fit

PATH = Path(__file__).resolve().parents[1] / "docs" / "_static" / "sweep.png"


def main():
    mcmc = fit(eight_schools, Y, SIGMA, tau_scale=5.0)
    # The grid goes beyond the run's reach on purpose, to show the verdict.
    with warnings.catch_warnings(action="ignore", category=bise.UnreliableWarning):
        study = bise.sweep(mcmc, {"tau_scale": np.geomspace(0.02, 30, 200)}, var_names="tau")
    bise.report(study)

    plt.rcParams.update({"figure.figsize": (7, 3.3), "axes.spines.top": False, "axes.spines.right": False})
    ax = bise.plot_sweep(study)
    scales = np.geomspace(0.02, 30, 12)
    exact = [Schools(scale).mean["tau"] for scale in scales]
    ax.plot(scales, exact, "o", color="black", fillstyle="none", markersize=5, label="exact mean")
    ax.set(xlabel="scale of the prior on tau", ylabel="tau, the spread between schools")
    ax.set_title("200 priors from one fit")
    ax.legend(fontsize="small", frameon=False, loc="upper left", bbox_to_anchor=(0.2, 1))
    ax.figure.savefig(PATH, dpi=120, metadata={"Software": None})


if __name__ == "__main__":
    main()
