"""Random pools and targets with known answers, and how the verdict and the error bars fare on them."""

import functools
import warnings

import numpy as np
import pandas as pd
from numpyro.infer import NUTS

import bise_ppl as bise
from bise_ppl._model.execute import Spec
from bise_ppl._routes import refit
from problems.families import CHANCES, FAMILIES, LEVELS, DataSets, Groups

# Each path's number of pools. On a grid the probe looks at a few targets, and elsewhere at each.
PATHS = {
    "weights": 120,
    "grid": 120,
    "groups": 120,
    "moment_match": 60,
    "transport": 90,
    "explore": 90,
    "large groups": 60,
    "blocks": 10,
}
STATISTICS = ("mean", "sd", *LEVELS, *CHANCES, "shift", "evidence")
KINDS = {"independent": 0.0, "autocorrelated": 0.7, "NUTS": None}
TARGETS, BLOCK = 8, 96
SHAPE = (4, 1000)


@functools.cache
def _nuts(family, size):
    options = {
        "num_warmup": 500,
        "num_samples": SHAPE[1],
        "num_chains": SHAPE[0],
        "chain_method": "sequential",
    }
    traced = ("a", "b") if family.site == "x" else ("tau_scale", "mu_scale")
    return refit.Refitter(refit.Sampler(NUTS(family.model, target_accept_prob=0.9), options), traced, False)


def make_run(family, size, kind, rng, settings):
    settings = {name: value for name, value in settings.items() if name != "cuts"}
    draws = family.draws(settings, rng, SHAPE, KINDS[kind] or 0.0)
    run = bise.Run.from_draws(
        family.model, {name: np.float32(each) for name, each in draws.items()}, settings
    )
    if kind != "NUTS":
        return run
    return _nuts(family, size).fit(Spec(family.model, run.settings), run, int(rng.integers(2**31)))


def true_size(family, pool, target):
    """The paper's effective size with the true κ. Only its draws show a run's autocorrelation."""
    sizes = [run.size / run.mixing.typical_time for run in pool]
    return sizes @ np.exp([-family.log_kappa(target, run.settings) for run in pool])


def _event_levels(count):
    """For each target, the levels of its events: in the lower tail and the upper by turns."""
    chances = np.array(list(CHANCES.values()))
    return np.where(np.arange(count)[:, None] % 2, 1 - chances, chances)


def score(family, pool, targets, result):
    """One row for each target: the verdict, and how many standard errors each estimate is from the truth."""
    diagnostics, first, each = result["diagnostics"], family.truth(pool[0].settings), np.arange(len(targets))

    def read(group, statistic):
        # Targets share their draws. Reading another element for each keeps their errors further apart.
        values = result[group][family.site].sel(statistic=statistic).values.reshape(len(targets), -1)
        return values[each, each % values.shape[1]]

    truths = pd.DataFrame(map(family.truth, targets))
    truths[list(LEVELS)] = [family.quantile(target, list(LEVELS.values())) for target in targets]
    rows = {
        name: (read("summary", name) - truths[name]) / read("summary", f"mcse_{name}")
        for name in ("mean", "sd", *LEVELS)
    }
    chance, error = (
        result["summary"]["below"].sel(statistic=["mean", "mcse_mean"]).transpose("statistic", ...).values
    )
    if chance.ndim == 3:
        # Every target was asked for the events of all of them.
        chance, error = chance[each, each], error[each, each]
    rows |= dict(zip(CHANCES, ((chance - _event_levels(len(targets))) / error).T, strict=True))
    shift = (read("shift", "shift") - truths["mean"] + first["mean"]) / read("shift", "mcse_shift")
    rows["shift"] = shift.where(diagnostics["base_reliable"].values)
    evidence = diagnostics["log_evidence_ratio"].values - truths["evidence"] + first["evidence"]
    rows["evidence"] = evidence / diagnostics["mcse_log_evidence_ratio"].values
    rows |= {name: diagnostics[name].values for name in ("reliable", "pareto_k", "ess", "route", "faults")}
    rows["true_ess"] = [true_size(family, pool, target) for target in targets]
    return pd.DataFrame(rows)


def _groups_problem(rng, kind, count, rows, spreads, sizes):
    """A hierarchy of `count` groups of `rows`, and targets that each leave out one of `sizes` groups."""
    family, spread = Groups(), float(np.exp(rng.uniform(*np.log(spreads))))
    means, noise = rng.normal(0, np.hypot(rows**-0.5, spread), count), np.zeros((count, 1))
    if rows > 1:
        noise = rng.normal(size=(count, rows))
    y = means[:, None] + noise - noise.mean(axis=1, keepdims=True)
    whole = {"y": y, "kept": np.ones(count, bool), "spread": spread}
    left_out = [rng.choice(count, rng.choice(sizes), replace=False) for _ in range(TARGETS)]
    targets = [whole | {"kept": ~np.isin(np.arange(count), groups)} for groups in left_out]
    return family, bise.Pool(make_run(family, count, kind, rng, whole)), targets


def _problem(family, path, rng, new_run, size):
    """A pool, and the settings of targets around its runs."""
    counts = {"weights": [1, 1, 1, 2, 2, 3, 4, 6, 8], "moment_match": [1, 1, 2]}.get(path, [1])
    count = int(rng.choice(counts))
    places = rng.normal(size=(count, 2)) * [0.6 * np.sqrt(count), 0.15]
    pool = bise.Pool([new_run(family.settings(*place, size)) for place in places])
    nearest = 0.3 if path in ("weights", "grid") else 1.5
    reach = np.exp(rng.uniform(np.log(nearest), np.log(4.0), (TARGETS, 1)))
    ends = places[rng.choice(count, TARGETS)] + reach * rng.normal(size=(TARGETS, 2)) * [1.0, 0.2]
    return pool, [family.settings(*np.clip(place, [-5, -1], [5, 0.7]), size) for place in ends]


def _one_block(rng, kind):
    """The rows for many data sets from one run, with the default routes."""
    family, shapes = DataSets(), np.resize(DataSets.SHAPES, BLOCK)
    own = family.settings("easy", rng) | {"cuts": np.zeros(len(CHANCES))}
    pool = bise.Pool(bise.Run.from_draws(family.model, family.draws(own, rng, SHAPE, KINDS[kind]), own))
    targets = [family.settings(shape, rng) for shape in shapes]
    datasets = {name: np.array([target[name] for target in targets]) for name in targets[0]}
    datasets["cuts"] = np.array(list(map(family.quantile, targets, _event_levels(BLOCK))))
    options = {"var_names": ["x", "below"], "base": {}, "ci_prob": 0.95, "progress_bar": False}
    result = bise.sweep(pool, datasets=datasets, seed=int(rng.integers(2**31)), **options)
    families = [f"{shape}, in a block" for shape in shapes]
    return score(family, pool, targets, result).assign(
        path="blocks", family=families, kind=kind, method="one run"
    )


def one_pool(number, seed, path, kinds=tuple(KINDS), families=FAMILIES, probe=True):
    """The rows for one random pool. One of several runs is weighed by the default method or the mixture."""
    rng = np.random.default_rng([seed, number, list(PATHS).index(path)])
    family, kind = families[number % len(families)], str(rng.choice(kinds))
    size = int(rng.choice(family.sizes))
    new_run = functools.partial(make_run, family, size, kind, rng)
    if path == "blocks":
        return _one_block(rng, kind.replace("NUTS", "independent"))
    if path.endswith("groups"):
        kind = kind.replace("NUTS", "independent")
        layout = (12, 1, (0.3, 2.0), [1, 1, 2]) if path == "groups" else (40, 5, (0.25, 0.8), [1])
        family, pool, targets = _groups_problem(rng, kind, *layout)
    else:
        pool, targets = _problem(family, path, rng, new_run, size)
    if path in ("grid", "explore"):
        moving = str(rng.choice(["a", "b"] if family.site == "x" else ["tau_scale", "mu_scale"]))
        grid = {moving: np.sort([target[moving] for target in targets])}
        targets = [pool[0].settings | {moving: value} for value in grid[moving]]
    targets = targets[: TARGETS // 2] if path == "transport" else targets
    levels = _event_levels(len(targets))
    method = str(rng.choice(["normalized_balanced", "mixture"]))
    options = {
        "settings": {"cuts": np.array(list(map(family.quantile, targets, levels)))},
        "base": {name: value for name, value in pool[0].settings.items() if name != "cuts"},
        "var_names": [family.site, "below"],
        "method": method,
        "probe": probe,
        "ci_prob": 0.95,
        "progress_bar": False,
    }
    if path == "explore":
        pool, result = bise.explore(pool, grid, fit=new_run, moment_match=False, **options)
    elif path == "grid":
        result = bise.sweep(pool, grid, transport=False, **options)
    else:
        options |= {
            "moment_match": path == "moment_match",
            "transport": "always" if path == "transport" else False,
        }
        result = bise.sweep(pool, alternatives={str(at): each for at, each in enumerate(targets)}, **options)
    method = method if len(pool) > 1 else "one run"
    return score(family, pool, targets, result).assign(
        path=path, family=family.name, kind=kind, method=method
    )


def study(pools, seed, path="weights", **options):
    """The rows for `pools` pools."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bise.UnreliableWarning)
        frames = [one_pool(number, seed, path, **options).assign(pool=number) for number in range(pools)]
    return pd.concat(frames, ignore_index=True)


def judge(rows, statistics=STATISTICS):
    """How the reliable targets fare, in percent."""
    errors = rows.loc[rows["reliable"], list(statistics)].stack().dropna().abs()
    return {
        "reliable": rows["reliable"].sum(),
        "passed": 100 * rows["reliable"].mean(),
        "cover": 100 * (errors < 1.96).mean(),
        "over 4 errors": 100 * (errors > 4).mean(),
        "passed, true size over 400": 100 * rows["reliable"][rows["true_ess"] > 400].mean(),
    }


def strata(rows):
    """The rows by path, family, kind of draws and method, and near the limits of k and of the size."""
    weighed = rows[(rows["route"] != "transport") & (rows["path"] != "blocks")]
    k, ess = weighed["pareto_k"], weighed["ess"]
    return {
        "all": rows,
        **{name: part for by in ("path", "family", "kind", "method") for name, part in rows.groupby(by)},
        "a fitted Student-t": rows[rows["route"] == "moment_match"],
        "k from 0.35 to 0.5": weighed[k.between(0.35, 0.5)],
        "k from 0.5 to 0.7": weighed[k.between(0.5, 0.7)],
        "ess from 100 to 200": weighed[ess.between(100, 200)],
        "ess from 200 to 500": weighed[ess.between(200, 500)],
    }


def broken_limits(rows):
    """The limits that the rows break, in words. A stratum needs 200 reliable targets to be judged."""
    broken, overall = [], judge(rows)
    for name, part in strata(rows).items():
        found = judge(part)
        if found["reliable"] >= 200 and not (found["cover"] >= 92 and found["over 4 errors"] < 0.5):
            broken.append(
                f"{name}: {found['cover']:.1f}% covered, {found['over 4 errors']:.2f}% over 4 errors off"
            )
    # Wide error bars and a timid verdict would keep those limits too easily.
    if overall["cover"] > 98:
        broken.append(f"the error bars are too wide: {overall['cover']:.1f}% covered")
    if overall["passed, true size over 400"] < 95:
        broken.append(f"only {overall['passed, true size over 400']:.1f}% of the targets within reach pass")
    return broken
