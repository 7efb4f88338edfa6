"""Tables for a paper."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

import bise_ppl as bise
from problems import Schools, assert_less
from tests.report import results
from tests.report.results import changed

AWKWARD = ["[a_b] 5% & $x$", "*a|b* <i> _c_", r"\nope{#}~^", "1.50"]


def awkward():
    result = results.named().map_over_datasets(
        lambda group: group.assign_coords(alternative=AWKWARD) if "alternative" in group.dims else group
    )
    return bise.table(result, formatted=True)


def test_a_few_columns_are_rounded_by_their_errors():
    frame, whole = (bise.table(results.wide(), ["mu", "tau"], formatted=each) for each in (True, False))
    assert list(frame) == [
        *("mu_scale", "quantity", "mean", "sd", "95% interval", "MCSE of mean"),
        *("shift", "MCSE of shift", "verdict"),
    ]
    assert frame["mu_scale"].tolist() == ["3", "3", "4", "4", "5", "5"]
    assert frame["mean"].str.fullmatch(r"\d\.\d\d").all()
    assert_less(abs(frame["mean"].astype(float) - whole["mean"]), whole["mcse_mean"] / 2)
    ends = np.array(list(map(json.loads, frame["95% interval"])))
    assert_less(abs(ends - whole[["q2.5", "q97.5"]]), whole[["mcse_q2.5", "mcse_q97.5"]].to_numpy().max() / 2)
    assert abs(float(frame["mean"][0]) - Schools(mu_scale=3.0).mean["mu"]) < 4 * float(
        frame["MCSE of mean"][0]
    )
    assert frame["shift"].tolist()[-2:] == ["0", "0"]


def test_what_cannot_be_trusted_is_never_printed_bare():
    assert awkward()["verdict"].tolist() == ["not probed", "not probed", "unreliable", "unreliable"]
    assert set(bise.table(results.one(), "mu", formatted=True)["verdict"]) == {"reliable"}
    heavy = bise.table(results.clashing(), "run", formatted=True)
    assert (set(heavy["mean"]), set(heavy["verdict"])) == ({"-"}, {"heavy tail"})
    assert (heavy["median"].astype(float) > 1).all()
    baseless = changed(results.one(), "diagnostics", "base_reliable", ..., False)
    assert set(bise.table(baseless, formatted=True)["verdict"]) == {"unreliable base"}
    assert "90% interval" not in bise.table(results.event(), formatted=True)


def test_labels_stay_text_in_latex():
    lines = awkward()[["alternative", "90% interval"]].to_latex().splitlines()
    assert lines[0] == r"\begin{tabular}{lr}"
    assert lines[2] == r"alternative & 90\% interval \\"
    assert [line.rpartition(" & ")[0] for line in lines[4:8]] == [
        r"{}[a\_b] 5\% \& \$x\$",
        r"{}*a\textbar{}b* \textless{}i\textgreater{} \_c\_",
        r"\textbackslash{}nope\{\#\}\textasciitilde{}\^{}",
        "1.50",
    ]
    assert lines[4].split(" & ")[0] in awkward().set_index("alternative").to_latex(
        escape=True, columns=["sd"]
    )
    assert AWKWARD[0] in awkward().to_latex(escape=False)


def test_labels_and_trailing_zeros_stay_in_markdown_and_html():
    rows = awkward()[["alternative"]].to_markdown().splitlines()[2:]
    expected = [r"[a_b] 5% \& \$x\$", r"\*a\|b\* \<i\> \_c\_", r"\\nope{#}\~^", "1.50"]
    assert [row.strip("| ") for row in rows] == expected
    assert "1.50" in awkward().tail(1).to_markdown()
    html = ElementTree.fromstring(awkward().to_html())
    assert [row[0].text for row in html.iter("tr")] == ["alternative", *AWKWARD]
    assert "tex2jax_ignore" in html.get("class")


def test_studies_and_readings_are_formatted_too():
    frame, whole = (bise.table(results.derivatives(), "mu", formatted=each) for each in (True, False))
    assert list(frame)[:4] == ["setting", "quantity", "derivative", "MCSE of derivative"]
    assert_less(abs(frame["derivative"].astype(float) - whole["derivative"]), whole["mcse_derivative"])
    frame = bise.table(results.sensitivity(), "mu", formatted=True)
    assert frame.iloc[0].tolist()[1:3] == [f"{each:.3f}" for each in results.sensitivity()["mu"].values]
    reading = bise.tipping_point(results.wide(), "mu", 3.5)
    row = bise.table(reading, formatted=True).iloc[0]
    assert (row["quantity"], row["threshold"]) == ("mean of mu", "3.5")
    assert len(row[f"{reading.attrs['dim']} at crossing"]) <= 5
    lower, upper = map(float, row["95% Monte Carlo interval"].strip("[]").split(","))
    assert lower < reading["value"] < upper
    with pytest.raises(bise.BiseError, match="True or False"):
        bise.table(reading, formatted="latex")


def test_a_tipping_point_says_what_it_rests_on():
    unprobed = bise.tipping_point(results.wide(), "mu", np.float32(3.3))
    assert "Not probed" in unprobed["message"].item()
    row = bise.table(unprobed, formatted=True).iloc[0]
    assert (row["threshold"], row["verdict"]) == ("3.3", "not probed")
    probed = bise.tipping_point(changed(results.wide(), "diagnostics", "probed", ..., True), "mu", 3.3)
    assert "probe" not in probed["message"].item()
    assert "verdict" not in bise.table(probed, formatted=True)
    heavy = bise.tipping_point(results.clashing(), "run", 500, dim="mean")
    assert set(bise.table(heavy, formatted=True)["verdict"]) == {"heavy tail"}


def test_a_rare_count_is_not_taken_for_an_event():
    result = results.event().isel(loc=[0])
    sd = result["summary"]["statistic"].values.tolist().index("sd")
    row = bise.table(changed(result, "summary", "value", (0, sd), 0.7), formatted=True).iloc[0]
    assert (row["sd"][:3], row["90% interval"]) == ("0.7", "[0, 1]")


def test_an_unformatted_table_keeps_its_labels_too():
    frame = bise.table(results.one(), "theta[4]")[["quantity", "mcse_mean"]]
    latex = frame.to_latex(formatters={"mcse_mean": lambda _: "small"})
    assert r"mcse\_mean" in latex
    assert r"theta[\$5 to \$6] & small" in latex
    assert r"theta[\$5 to \$6]" in frame.to_markdown()
    assert "tex2jax_ignore" in frame._repr_html_()
