"""The public call: any result as a short page, or as a file with its figures."""

import os

import xarray as xr
from numpyro.infer import MCMC

from bise_ppl._documents import appendix, files, plain, render
from bise_ppl._documents.document import Document
from bise_ppl._report import kinds
from bise_ppl._report.appendix.reading import Checks
from bise_ppl._report.kinds import Kind, Result
from bise_ppl._runs.run import Run
from bise_ppl._types import Names


def _document(result: Result, var_names: Names | None) -> Document:
    kind = kinds.kind_of(result)
    kinds.check_names(kind, var_names)
    if isinstance(result, xr.Dataset):
        return plain.of_dataset(kind, result, var_names)
    if kind is Kind.ROBUSTNESS:
        return appendix.document(Checks(result, var_names))
    return plain.of_tree(result, var_names)


def report(
    result: Result | Run | MCMC, var_names: Names | None = None, *, path: str | os.PathLike[str] | None = None
) -> None:
    """Print a result as a short table and one sentence on what to do, or write it to a file with its figures.

    Numbers are rounded by their Monte Carlo errors. A long sweep shows the targets that matter: the ends, the
    base, the largest shifts and unreliable ones. The remarks and the advice cover all targets and quantities.
    In a notebook the table is HTML.

    Parameters
    ----------
    result
        Any result, or a run, which stands for its own posterior.
    var_names
        Sites, or elements such as `"theta[0]"`. The default is all of them.
    path
        A file to write or replace, and then nothing is printed. `.html` gives one page that needs no network.
        `.md` and `.tex` put their figures beside the file, in a folder such as `appendix_files`.

    Examples
    --------
    >>> result = bise.reweight(mcmc, {"tau_scale": 2.0})
    >>> bise.report(result, var_names=["mu", "tau"])  # doctest: +ELLIPSIS
    Reliable: ... effective draws, Pareto k ...
    (q5 to q95 is the 90% credible interval; mcse is the Monte Carlo error)...
    >>> bise.report(result, "mu", path="mu.html")
    """
    file = None if path is None else files.checked(path)
    document = _document(kinds.as_result(result), var_names)
    if file is None:
        render.show(document)
    else:
        files.write(document, file)
