"""What every figure owes its user."""

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure

import bise_ppl as bise
from bise_ppl._plots import canvas
from tests.plots.reading import drawn, legend
from tests.report import results
from tests.report.results import changed

# As mathematics, this does not parse.
AWKWARD = r"_$\nope$"


def renamed(result):
    names = {"loc": AWKWARD, "x": AWKWARD + "x"}
    return result.map_over_datasets(
        lambda group: group.rename({old: new for old, new in names.items() if old in group.variables})
    )


FIGURES = [
    (bise.plot_sweep, results.line),
    (bise.plot_sweep, results.named),
    (bise.plot_map, results.plane),
    (bise.plot_densities, results.named),
    (bise.plot_forest, results.named),
    (bise.plot_shares, results.line),
    (bise.plot_evidence, results.line),
]


@pytest.mark.parametrize(("plot", "make"), FIGURES)
def test_a_figure_draws_awkward_names_on_the_axes_given_and_changes_no_setting(plot, make):
    before, ax = dict(mpl.rcParams), Figure().subplots()
    assert plot(renamed(make()), ax=ax) is ax
    ax.figure.draw_without_rendering()
    assert not plt.get_fignums()
    assert dict(mpl.rcParams) == before


@pytest.mark.parametrize(("plot", "make"), FIGURES)
def test_a_figure_with_nothing_reliable_says_so(plot, make):
    ax = plot(changed(make(), "diagnostics", "reliable", ..., False))
    ax.figure.draw_without_rendering()
    texts = ax.get_yticklabels() if plot is bise.plot_forest else ax.get_legend().get_texts()
    assert any("unreliable" in text.get_text() for text in texts)
    assert not drawn(ax, "mcse")
    assert not drawn(ax, "posterior")


@pytest.mark.parametrize(("plot", "make"), FIGURES)
@pytest.mark.parametrize("layout", [None, "constrained"])
def test_no_legend_hides_a_line(plot, make, layout):
    ax = plot(make(), ax=Figure((4.5, 3), layout=layout).subplots())
    ax.figure.draw_without_rendering()
    box = ax.get_legend().get_window_extent()
    for line in filter(lambda line: line.get_clip_box(), ax.lines):
        xy = line.get_transform().transform(line.get_xydata())
        along = np.linspace(xy[:-1], xy[1:], 20).reshape(-1, 2)
        assert not any(box.contains(*point) and line.get_clip_box().contains(*point) for point in along)
    assert ax.figure.bbox.padded(1).count_contains(box.corners()) == 4


def test_calls_on_one_axes_take_the_styles_colours_in_turn_and_share_a_legend():
    with mpl.rc_context(
        {"axes.prop_cycle": mpl.cycler(color=["#112233", "#445566"]), "figure.figsize": (5, 3)}
    ):
        ax = bise.plot_sweep(results.geometric(), "mu", label="_first")
        bise.plot_sweep(results.geometric(), "tau", label="$second$", ax=ax)
    assert [line.get_color() for line in drawn(ax, "estimate")] == ["#112233", "#445566"]
    assert ax.figure.get_size_inches().tolist() == [5, 3]
    assert legend(ax) == ["_first", "$second$", "90% posterior interval", "± 2 Monte Carlo errors", "runs"]


def test_text_is_escaped_as_the_style_needs():
    with mpl.rc_context({"text.parse_math": False}):
        assert canvas.escaped("$a_b$") == "$a_b$"
    with mpl.rc_context({"text.usetex": True}):
        assert canvas.escaped("$a_b$ 5%") == r"\$a\_b\$ 5\%"
