"""Reports as files."""

import re
import shutil
import subprocess
from html.parser import HTMLParser

import matplotlib as mpl
import matplotlib.pyplot as plt
import pytest

import bise_ppl as bise
from bise_ppl._report import escaping
from problems.pooled_mean import GROUPS
from tests.report import results


class Page(HTMLParser):
    """The tags of a page, each with its attributes, and its pieces of text."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def written(result, path):
    assert bise.report(result, path=path) is None
    return path.read_text(encoding="utf-8")


def test_the_page_stands_alone_and_its_labels_stay_text(tmp_path, capsys):
    with mpl.rc_context({"text.usetex": True}):
        page = Page(written(results.on_a_group(), tmp_path / "appendix.html"))
    assert [path.name for path in tmp_path.iterdir()] == ["appendix.html"]
    assert set(GROUPS) <= set(page.texts)
    tags = [tag for tag, _ in page.tags]
    assert not {"b", "script", "link", "a"} & set(tags)
    assert (tags.count("table"), tags.count("figure")) == (5, 5)
    assert all(attrs["src"].startswith("data:") and attrs["alt"] for tag, attrs in page.tags if tag == "img")
    words = " ".join(page.texts)
    for fact in (
        "for the prior: effect",
        "for the data: y",
        "effect.scale from 0.25 to 4",
        "seed was 0",
        "numpyro 0.",
    ):
        assert fact in words
    assert words.count("Kallioinen") == 2
    assert not capsys.readouterr().out
    assert not plt.get_fignums()


def test_markdown_escapes_labels_and_links_its_figures(tmp_path):
    page = written(results.on_a_group(), tmp_path / "my report (1).md")
    for cell in (r"| \<b\>north\</b\> |", r"| 50% \& more |", r"| \_\$x^2\$ [a]\(b) |"):
        assert cell in page
    assert "<b>" not in page
    figures = re.findall(r"^!\[Figure \d\]\(([\w/.-]+)\)$", page, re.MULTILINE)
    assert len(figures) == 6
    assert all((tmp_path / each).read_bytes().startswith(b"\x89PNG") for each in figures)


def test_latex_escapes_labels_and_compiles(tmp_path):
    page = written(results.on_a_group(), tmp_path / "50% sure.tex")
    assert r"\textless{}b\textgreater{}north\textless{}/b\textgreater{} &" in page
    assert r"50\% \& more &" in page
    assert r"\DeclareUnicodeCharacter{03C4}{\ensuremath{\tau}}" in page
    if shutil.which("pdflatex"):
        (tmp_path / "50% sure.tex").rename(tmp_path / "report.tex")
        done = subprocess.run(["pdflatex", "-halt-on-error", "report.tex"], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stdout[-1000:]


@pytest.mark.parametrize(
    ("make", "figures"),
    [
        (results.one, 1),
        (results.named, 1),
        (results.plane, 1),
        (results.event, 1),
        (results.influence, 1),
        (results.sensitivity, 1),
        (results.scores, 1),
        (lambda: bise.tipping_point(results.wide(), "mu", 3.5), 0),
    ],
)
def test_any_result_is_written_with_what_is_printed(make, figures, tmp_path, capsys):
    page = Page(written(make(), tmp_path / "report.html"))
    bise.report(make())
    assert set(capsys.readouterr().out.split()) <= set(" ".join(page.texts).split())
    assert [tag for tag, _ in page.tags].count("img") == figures


@pytest.mark.parametrize(
    ("label", "escaped"),
    [("# a", r"\# a"), ("- a", r"\- a"), ("1. a", r"1\. a"), ("[a]: b", r"\[a]: b"), ("a\n\n# b", "a  # b")],
)
def test_a_label_starts_no_block_in_markdown(label, escaped):
    assert escaping.markdown(label) == escaped


@pytest.mark.parametrize(
    ("path", "message"),
    [("report.pdf", "must end in"), ("absent/report.md", "does not exist"), (3, "a string")],
)
def test_a_bad_path_is_refused(path, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(bise.BiseError, match=message):
        bise.report(results.one(), path=path)
    assert not list(tmp_path.iterdir())
