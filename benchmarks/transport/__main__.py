"""Ask every question with `reweight`, cold, and hold the answer against NUTS.

    python -m benchmarks.transport [--cache FOLDER] [--peers] [--publish] [word ...]

Words pick the questions whose names hold one of them. Times are CPU seconds, each after JAX's caches are
emptied. The fits take about half an hour, so `--cache` keeps them. `--peers` times `peers.py` instead.
The tables are published when every question is asked, or with `--publish`.
"""

import argparse
import pickle
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from numpyro.diagnostics import effective_sample_size

import bise_ppl as bise
from benchmarks.blocks import cold
from benchmarks.tables import publish
from benchmarks.transport import peers, refits
from benchmarks.transport.questions import studies
from bise_ppl._routes.transport import sampler

REFERENCE_CHAINS = 8


def kept(folder, name, function, *arguments):
    """What `function` gives, from `folder` if it is there."""
    if folder is None:
        return function(*arguments)
    path = folder / f"{name}.pkl"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(function(*arguments)))
    return pickle.loads(path.read_bytes())


def ask(mcmc, change, reference):
    """The answer's route, verdict and cost, and its means' distances from the reference in joint errors."""
    made, sample = [], sampler.sample

    def recorded(*arguments, **options):
        made.append(sample(*arguments, **options))
        return made[-1]

    with mock.patch.object(sampler, "sample", recorded), warnings.catch_warnings(action="ignore"):
        result, seconds = cold(bise.reweight, mcmc, change, progress_bar=False)
    verdict = {name: result["diagnostics"][name].item() for name in ("route", "reliable", "faults")}
    row = verdict | {"seconds": seconds, "gradients": np.nan, "ess": np.nan}
    if made and made[0].run is not None:
        row |= {"gradients": made[0].gradients, "ess": refits.least_ess(made[0].run.draws)}
    if not verdict["reliable"]:
        return row, np.zeros(0)
    scores = []
    for name, draws in reference.items():
        mean, error = (result["summary"][name].sel(statistic=each).values for each in ("mean", "mcse_mean"))
        with np.errstate(all="ignore"):
            variance = draws.var((0, 1), dtype=float) / effective_sample_size(draws.astype(float))
            scores.append(
                ((mean - draws.mean((0, 1), dtype=float)) / np.sqrt(error**2 + variance))[variance > 0]
            )
    scores = np.concatenate(scores)
    return row | {"values": len(scores), "worst z": np.abs(scores).max()}, scores


def against_peers(study, mcmc, settings, reference):
    """Each peer's seconds and gradients, and its worst error of a mean in posterior sds."""
    row = {}
    for peer in (peers.smc, peers.warm_nuts):
        (draws, gradients), seconds = cold(peer, study, mcmc, settings)
        gaps = (
            np.abs(draws[name].mean(0) - each.mean((0, 1))) / each.std((0, 1))
            for name, each in reference.items()
        )
        figures = {"seconds": seconds, "gradients": gradients, "error": max(map(np.max, gaps))}
        row |= {f"{peer.__name__} {name}": value for name, value in figures.items()}
    return row


def summarise(table, scores, published):
    ratios = {
        "time, as users write it": table["refit seconds"] / table["seconds"],
        "time, wholly under `jax.jit`": table["jit seconds"] / table["seconds"],
        "gradients, where chains were run": table["jit gradients"] / table["gradients"],
        "gradients for each effective draw, likewise": table.eval(
            "`jit gradients` / `jit ess` / (gradients / ess)"
        ),
    }
    costs = pd.DataFrame(ratios).agg(["min", "median", "max"]).T.map("{:.1f}".format)
    costs = costs.set_axis(["least", "median", "most"], axis=1).rename_axis("a refit's cost over ours")
    routes = table["route"].value_counts()
    answers = {
        "reliable": f"{table['reliable'].sum()} of {len(table)}",
        "routes": ", ".join(f"{route} {count}" for route, count in routes.items()),
        "median seconds": f"{table['seconds'].median():.1f}",
        "means": f"{len(scores):,}",
        "their distance from the reference, in joint errors: rms, worst": (
            f"{np.sqrt(np.mean(scores**2)):.2f}, {np.abs(scores).max():.1f}"
        ),
    }
    print(table.round(1).to_string(), end="\n\n")
    for name, frame in {
        "transport_answers": pd.DataFrame([answers]),
        "transport_costs": costs.reset_index(),
    }.items():
        if published:
            publish(name, frame)
        else:
            print(frame.to_string(index=False))


def main(cache, words, with_peers, published):
    rows, scores = {}, []
    for name, study in studies().items():
        asked = [each for each in study.questions if any(word in f"{name}: {each}" for word in words or [""])]
        mcmc = kept(cache, f"start {name}", refits.as_written, study, study.settings)[0] if asked else None
        for question in asked:
            change, label = study.questions[question], f"{name} {question}"
            settings = study.settings | change
            cost, reference = kept(cache, f"jit {label}", refits.under_jit, study, settings, REFERENCE_CHAINS)
            shapes = {
                site: value.shape[1:]
                for site, value in mcmc.get_samples().items()
                if site in mcmc.last_state.z
            }
            if with_peers:
                if shapes != {site: value.shape[2:] for site, value in reference.items()}:
                    continue
                row = against_peers(study, mcmc, settings, reference)
            else:
                row, own = ask(mcmc, change, reference)
                scores.append(own)
                row["refit seconds"] = kept(
                    cache, f"refit {label}", refits.seconds_as_written, study, settings
                )
                row |= {f"jit {key}": cost[key] for key in ("seconds", "gradients", "ess")}
            rows[f"{name}: {question}"] = row
            print(f"{name}: {question}", row, flush=True)
    table = pd.DataFrame.from_dict(rows, orient="index")
    if with_peers:
        print(table.round(2).to_string(), table.agg(["median", "max"]).round(2).to_string(), sep="\n\n")
    else:
        summarise(table, np.concatenate(scores), published or not words)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--publish", action="store_true")
    given = parser.parse_args()
    main(given.cache, given.words, given.peers, given.publish)
