import re
from pathlib import Path

import pytest

import bise_ppl as bise
from bise_ppl._engine.base import SHIFTS
from bise_ppl._faults import Fault
from bise_ppl.core.summaries import STATISTICS

ROOT = Path(__file__).parents[1]


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_the_reference_lists_the_exports_and_nothing_else():
    listed = re.findall(r"^\.\. auto\w+:: bise_ppl\.(\w+)", read("docs/api.md"), re.MULTILINE)
    assert sorted(listed) == sorted(bise.__all__)


def test_the_reference_lists_every_source_of_draws():
    listed = re.findall(r"\bfrom_\w+", read("docs/api.md"))
    assert set(listed) == {name for name in vars(bise.Run) if name.startswith("from_")}


@pytest.mark.parametrize("fault", Fault)
def test_every_fault_has_its_row(fault):
    assert f"| `{fault.code}` | {fault.message} |" in read("docs/results.md")


def test_every_statistic_is_explained():
    assert {*STATISTICS, *SHIFTS} <= set(re.findall(r"`(\w+)`", read("docs/results.md")))


def test_the_readme_runs(tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", read("README.md"), re.MULTILINE | re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks), "README.md", "exec"), {"__name__": "readme"})
