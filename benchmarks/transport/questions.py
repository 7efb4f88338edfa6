"""For each model, the settings of the first fit and the questions that are then asked of it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpyro.infer import init_to_median

from benchmarks.transport import models


class Study(NamedTuple):
    """`questions` are changes of `settings`, by name. `options` are those of NUTS, for every fit."""

    model: Callable
    settings: dict
    questions: dict[str, dict]
    options: dict = {}  # noqa: RUF012


def studies():
    """Every study, by name."""

    def data(maker):
        return maker(np.random.default_rng(0))

    made = {}
    x, y = data(models.regression_data)
    made["regression"] = Study(
        models.regression,
        {"x": x[:434, :2], "y": y[:434]},
        {
            "two more predictors": {"x": x[:434]},
            "Student-t noise of unknown tail": {"robust": True},
            "unequal variances": {"spread_by": x[:434, 0]},
            "twice the rows": {"x": x[:, :2], "y": y},
        },
    )
    x, y = data(models.logistic_data)
    made["logistic"] = Study(
        models.logistic,
        {"x": x[:1500, :20], "y": y[:1500]},
        {
            "probit link": {"probit": True},
            "four more predictors": {"x": x[:1500]},
            "twice the rows": {"x": x[:, :20], "y": y},
            "a learned prior scale": {"pooled": True},
        },
    )
    x, y = data(models.counts_data)
    made["counts"] = Study(
        models.counts,
        {"x": x, "y": y},
        {
            "negative binomial": {"family": "negative binomial"},
            "zero inflation": {"family": "zero-inflated"},
            "an effect for each row": {"family": "lognormal"},
        },
    )
    radon = data(models.radon_data)
    rest = {name: radon[name][radon["county"] > 0] for name in ("county", "floor", "y")}
    made["radon"] = Study(
        models.radon,
        radon,
        {
            "a county-level predictor": {"use_uranium": True},
            "varying slopes": {"slopes": True},
            "the largest county left out": rest,
            "Student-t noise": {"df": 4.0},
        },
    )
    y = data(models.sleep_data)
    made["sleep"] = Study(
        models.sleep,
        {"y": y[:18]},
        {
            "ten more people": {"y": y},
            "correlated effects": {"correlated": True},
            "a quadratic term": {"curved": True},
            "Student-t noise": {"df": 3.0},
        },
    )
    y = data(models.items_data)
    made["items"] = Study(
        models.items,
        {"y": y[:300, :12]},
        {
            "a discrimination for each item": {"discriminate": True},
            "thirty more people": {"y": y[:, :12]},
            "two more items": {"y": y[:300]},
        },
    )
    x, y, error = data(models.groups_data)
    made["meta-analysis"] = Study(
        models.groups,
        {"y": y[:900], "error": error[:900]},
        {
            "97 more studies": {"y": y, "error": error},
            "Student-t effects": {"df": 4.0},
            "a moderator": {"x": x[:900]},
        },
    )
    x, y = data(models.horseshoe_data)
    made["horseshoe"] = Study(
        models.horseshoe,
        {"x": x[:80, :20], "y": y[:80]},
        {
            "five more predictors": {"x": x[:80]},
            "half as many rows again": {"x": x[:, :20], "y": y},
            "a far tighter global scale": {"tau_scale": 0.001},
        },
        {"target_accept_prob": 0.95},
    )
    x, y = data(models.process_data)
    made["Gaussian process"] = Study(
        models.process,
        {"x": x[:25], "y": y[:25]},
        {
            "Matérn kernel": {"matern": True},
            "a linear trend": {"trend": True},
            "twice the points": {"x": x, "y": y},
        },
    )
    y = data(models.predation_data)
    made["predator and prey"] = Study(
        models.predation,
        {"y": y[:10]},
        {
            "four more years": {"y": y},
            "a carrying capacity": {"capacity": True},
        },
        # At NumPyro's default start the solver can give negative numbers of animals, and NUTS then raises.
        {"dense_mass": True, "init_strategy": init_to_median},
    )
    y = data(models.mixture_data)
    made["mixture"] = Study(
        models.mixture,
        {"y": y[:300]},
        {
            "a third component": {"components": 3},
            "one scale for all": {"shared": True},
            "twice the rows": {"y": y},
        },
    )
    y = data(models.volatility_data)
    made["volatility"] = Study(
        models.volatility,
        {"y": y[:150]},
        {
            "Student-t noise": {"df": 4.0},
            "one more day": {"y": y[:151]},
            "thirty more days": {"y": y},
        },
    )
    y = data(models.garch_data)
    made["GARCH"] = Study(
        models.garch,
        {"y": y[:200]},
        {
            "Student-t noise": {"df": 4.0},
            "an asymmetric response": {"asymmetric": True},
            "twice the days": {"y": y},
        },
    )
    y = data(models.smoothing_data)
    made["smoothing"] = Study(
        models.smoothing,
        {"y": y},
        {
            "a drift": {"drifting": True},
            "Student-t noise": {"df": 3.0},
        },
    )
    return made
