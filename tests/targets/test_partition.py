"""Which cells are rows, what they are called, and how folds and time are laid over them."""

import pickle

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import scan
from scipy.stats import norm

import bise_ppl as bise
from bise_ppl._errors import BiseError
from bise_ppl._model.alignment import aligned
from bise_ppl._result.labels import Labels
from bise_ppl._targets.change import Change
from bise_ppl._targets.naming import by_position
from bise_ppl._targets.partition import Partition
from bise_ppl._targets.rows import Rows
from bise_ppl._targets.scored import check_constants
from tests.model.densities import MEMORY, assert_close, traced

Y = np.random.default_rng(0).normal(size=(3, 5))
SEEN = np.array([True, False, True, True, False])
MU = {"mu": np.array([-0.3, 0.4])}


def program_of(likelihood, settings=None, **change):
    def model(y=None):
        likelihood(sample("mu", dist.Normal()))

    return traced(model, MU, settings, **change)


def rows_of(likelihood, settings=None, **options):
    return Rows.of(program_of(likelihood, settings), **options)


def values_of(rows, program):
    return np.hstack([window for _, window in rows.log_likelihoods(program, MU, MEMORY)])


def series(mu):
    sample("y", dist.Normal(mu), obs=Y[0])


def gaps(mu):
    sample("y", dist.Normal(mu, validate_args=False).mask(SEEN), obs=np.where(SEEN, Y[0], np.nan))


def censored(mu):
    with plate("row", 5):
        gaps(mu)
        factor("tail", jax.numpy.where(SEEN, 0.0, jax.scipy.special.log_ndtr(mu - 1)))


def masked_by_hand(mu):
    factor("y", jax.numpy.where(SEEN, dist.Normal(mu).log_prob(Y[0]), 0.0))


def masked_by_a_product(mu):
    factor("y", SEEN * dist.Normal(mu).log_prob(Y[0]))


def events_with_a_jacobian_for_each_value(mu):
    sample("y", dist.Normal(mu).expand([3, 5]).to_event(1), obs=Y)
    factor("jacobian", -Y)


def panel(mu):
    with plate("store", 3, dim=-2), plate("week", 5):
        sample("y", dist.Normal(mu), obs=Y)


def series_as_events(mu):
    with plate("store", 3):
        sample("y", dist.Normal(mu).expand([5]).to_event(1), obs=Y)


def short_series_as_events(mu):
    sample("y", dist.Normal(mu).expand([5, 3]).to_event(1), obs=Y.T)


def short_walks(mu):
    sample("y", dist.GaussianRandomWalk(jax.numpy.exp(mu), 3).expand([5]), obs=Y.T)


def panel_in_a_scan(mu):
    scan(lambda _, y: (None, sample("y", dist.Normal(mu).expand([5]), obs=y)), None, Y)


DENSITY = norm.logpdf(Y, MU["mu"][:, None, None])


@pytest.mark.parametrize(
    ("likelihood", "truth"),
    [
        (gaps, DENSITY[:, 0, SEEN]),
        (masked_by_hand, DENSITY[:, 0, SEEN]),
        (masked_by_a_product, DENSITY[:, 0, SEEN]),
        (censored, np.where(SEEN, DENSITY[:, 0], norm.logcdf(MU["mu"][:, None] - 1))),
        (events_with_a_jacobian_for_each_value, (DENSITY - Y).sum(axis=2)),
    ],
)
def test_a_row_is_a_datum_with_all_that_belongs_to_it(likelihood, truth):
    with jax.numpy_rank_promotion("raise"):
        rows = rows_of(likelihood)
        assert_close(values_of(rows, program_of(likelihood)), truth)
        weights = np.arange(len(rows), dtype=float)
        weighted = program_of(likelihood, row_weights=rows.by_site(weights))
        assert_close(Rows.of(weighted).weights, weights)
        assert_close(values_of(pickle.loads(pickle.dumps(rows)), weighted), weights * truth)


def test_a_factor_that_may_be_part_of_the_rows_or_more_rows_is_refused():
    def two_samples(mu):
        series(mu)
        factor("more", dist.Normal(mu).log_prob(Y[1]))

    with pytest.raises(BiseError, match=r"put both in one plate\. If not, name both in site="):
        rows_of(two_samples)
    assert len(rows_of(two_samples, site=["y", "more"])) == 10


def test_a_row_whose_term_rounds_to_zero_at_some_values_is_a_row():
    assert len(rows_of(lambda mu: factor("y", jax.nn.log_sigmoid(1e4 * Y[0] * mu)))) == 5


def test_a_constant_that_may_be_a_summed_jacobian_is_not_left_out_of_the_scores():
    def model():
        series(sample("mu", dist.Normal()))
        factor("jacobian", -Y[0].sum())

    with pytest.raises(BiseError, match=r"'jacobian' is a constant .* site="):
        bise.cross_validate(bise.Run.from_draws(model, {"mu": np.linspace(-1, 1, 400).reshape(4, 100)}))


def test_a_constant_beside_discrete_data_is_no_jacobian():
    def counts(mu):
        sample("y", dist.Poisson(jax.numpy.exp(mu)), obs=np.arange(5))
        factor("offset", 3.0)

    check_constants(program_of(counts))


def test_padding_has_no_name_and_no_fold():
    rows = rows_of(gaps)
    assert list(rows.names()) == ["y[0]", "y[2]", "y[3]"]
    assert list(Partition.of(rows, ["a", None, "b", "a", None], 0).of_row) == [0, 1, 0]
    assert list(Partition.of(rows, ["a", "b", "a"], 0).of_row) == [0, 1, 0]
    steps = Partition.in_time(rows, 1, 1)
    assert (len(steps), list(steps.rows([1, 3]))) == (4, [2])


@pytest.mark.parametrize(
    ("likelihood", "options", "axis"),
    [
        (panel, {"time": "week"}, 1),
        (panel, {"time": -2}, 0),
        (series_as_events, {"time": "t", "labels": Labels(dims={"y": ["store", "t"]})}, 1),
        (panel_in_a_scan, {}, 0),
    ],
)
def test_time_is_the_axis_that_is_named_or_scanned(likelihood, options, axis):
    steps = Partition.in_time(rows_of(likelihood, **options), 1, 1)
    np.testing.assert_array_equal(steps.of_row, np.indices(Y.shape)[axis].ravel())


@pytest.mark.parametrize("likelihood", [panel, series_as_events, short_series_as_events, short_walks])
def test_time_is_not_guessed_among_several_axes(likelihood):
    with pytest.raises(BiseError, match=r"which axis of 'y' is time: .* \(3 long\).* time="):
        Partition.in_time(rows_of(likelihood), 1, 1)
    with pytest.raises(BiseError, match="time must be a plate"):
        rows_of(likelihood, time="day")


def test_a_summed_jacobian_of_a_latent_transform_is_refused():
    def scaled(mu):
        sample("y", dist.Normal(), obs=Y[0] * jax.numpy.exp(mu))
        factor("jacobian", 5 * mu)

    with pytest.raises(BiseError, match="'jacobian' may be the Jacobian"):
        rows_of(scaled)
    assert len(rows_of(scaled, site="y")) == 5


def test_a_summed_constant_of_truncation_is_refused():
    def truncated(mu):
        series(mu)
        factor("below", -5 * jax.scipy.special.log_ndtr(3 - mu))

    with pytest.raises(BiseError, match="'below' may be the constant of truncation"):
        rows_of(truncated)


def test_a_likelihood_that_is_one_number_is_a_row_only_where_that_is_asked_for():
    def summed(mu):
        factor("y", dist.Normal(mu).log_prob(Y).sum())

    assert list(rows_of(summed, summed=True).names()) == ["y"]
    with pytest.raises(BiseError, match="one number"):
        rows_of(summed)


def test_rows_and_folds_follow_the_index_of_the_data():
    rows = rows_of(series, {"y": pd.Series(Y[0], list("edcba"))})
    assert list(rows.names()[:2]) == ["y[e]", "y[d]"]
    folds = pd.Series({"a": 0, "b": 0, "c": 1, "d": 1, "e": 2})
    assert list(Partition.of(rows, folds, 0).of_row) == [2, 1, 1, 0, 0]


def test_a_row_has_one_name_in_results_and_in_changes():
    program = program_of(series, {"y": pd.Series(Y[0], pd.Index(range(1, 6), name="week"))})
    name = Rows.of(program).names()[1]
    assert (name, by_position(name, program, Labels())) == ("y[week=2]", "y[1]")
    with pytest.raises(BiseError, match="could be a position or a label"):
        by_position("y[2]", program, Labels())


def test_an_index_does_not_label_rows_that_the_model_reorders():
    rows = rows_of(series, {"y": pd.DataFrame({"y": Y[0, ::-1]}, list("abcde"))})
    assert rows.names()[0] == "y[0]"
    with pytest.raises(BiseError, match="the model reorders its data"):
        Partition.of(rows, pd.Series([0, 0, 1, 1, 2], list("abcde")), 0)


@pytest.mark.parametrize("transform", [np.log, lambda y: (y - y.mean()) / y.std()])
def test_a_sort_is_seen_through_a_transform(transform):
    def first_name(by):
        data = pd.DataFrame({"y": [3.0, 1, 8, 2, 5], "day": range(5)}, list("abcde"))

        def likelihood(mu):
            sample("y", dist.Normal(mu), obs=transform(data.sort_values(by)["y"].to_numpy()))

        return rows_of(likelihood, {"y": data}).names()[0]

    assert first_name(by="day") == "y[a]"
    assert first_name(by="y") == "y[0]"


def test_a_list_of_series_may_repeat_labels():
    weights = pd.Series([1.0, 2, 3], [0, 0, 1])
    assert Change.of(row_weights={"y": [weights, 2 * weights]}).row_weights["y"].values[1, 2] == 6


def test_a_list_of_series_keeps_its_labels():
    weights = pd.Series({7: 1.0, 5: 2.0, 6: 3.0})
    given = Change.of(row_weights={"y": [weights.sort_index(), weights]}).row_weights["y"]
    assert aligned(given, {"data": DATA}, "weights").tolist() == [[1, 2, 3]] * 2


@pytest.mark.parametrize(
    ("folds", "labels"),
    [
        (Y[0] > 0, [False, True]),
        (pd.period_range("2020-09", periods=2, freq="M").repeat([2, 3]), ["2020-09", "2020-10"]),
        (pd.cut(Y[0], [-10, 0, 10]), ["(-10, 0]", "(0, 10]"]),
        (list(zip("aabbb", [1, 1, 2, 2, 2], strict=True)), ["a, 1", "b, 2"]),
        (np.array([b"a", b"a", b"b", b"b", b"b"]), ["a", "b"]),
        (pd.Series([10, 9, 10, 9, 9], dtype=object), [9, 10]),
    ],
)
def test_labels_are_ones_that_a_file_can_hold(folds, labels):
    found = Partition.of(rows_of(series), folds, 0).labels
    assert (found.dtype != object, found.tolist()) == (True, labels)


@pytest.mark.parametrize("folds", [2.5, True, "county", [[1], [2, 3]], [1, 2], {"x": [1] * 5}])
def test_folds_of_the_wrong_kind_are_refused(folds):
    with pytest.raises(BiseError, match="folds"):
        Partition.of(rows_of(series), folds, 0)


DATA = pd.DataFrame({"y": [1.0, 2.0, 3.0]}, [7, 5, 6])


@pytest.mark.parametrize(
    ("given", "settings", "coords"),
    [
        (pd.Series({5: 2, 6: 3, 7: 1}), {"data": DATA}, None),
        (pd.Series({5: 2, 6: 3, 7: 1}), {"inputs": {"y": DATA["y"]}}, None),
        (pd.Series({"b": 2, "a": 1, "c": 3}), {}, {"row": ["a", "b", "c"]}),
        (xr.DataArray([2, 3, 1], {"row": [5, 6, 7]}), {"data": DATA}, None),
        (pd.Series([1, 2, 3]), {"data": DATA}, None),
        (pd.Series([1, 2, 3], [2, 4, 9]), {}, None),
    ],
)
def test_labelled_values_are_put_in_the_order_of_the_rows(given, settings, coords):
    assert list(aligned(given, settings, "weights", coords)) == [1, 2, 3]


@pytest.mark.parametrize(
    ("index", "settings"),
    [
        ([2, 0, 1], {"y": np.zeros(3)}),
        (["a", "b", "c"], {}),
        ([5, 6, 8], {"data": DATA}),
        ([5, 6, 7], {"data": DATA, "other": DATA.sort_index()}),
    ],
)
def test_labels_that_cannot_be_matched_are_refused(index, settings):
    with pytest.raises(BiseError, match="index of weights cannot be aligned"):
        aligned(pd.Series([1, 2, 3], index), settings, "weights")
