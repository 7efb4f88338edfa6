"""`update`: a run at a changed model, from the draws of earlier ones."""

from collections.abc import Mapping

from bise_ppl._engine.options import Options, whole_number
from bise_ppl._engine.request import Request
from bise_ppl._errors import BiseError, refuses_loose_settings
from bise_ppl._faults import describe
from bise_ppl._model.settings import Model
from bise_ppl._progress import progress
from bise_ppl._routes.transport.route import draw_at
from bise_ppl._runs.pool import Runs, as_pool
from bise_ppl._runs.run import Run
from bise_ppl._targets.change import Change
from bise_ppl._targets.grid import Grid
from bise_ppl._types import Given
from bise_ppl._verdict import wording


@refuses_loose_settings
def update(
    runs: Runs,
    settings: Given | None = None,
    *,
    priors: Given | None = None,
    model: Model | None = None,
    powers: Mapping[str, float] | None = None,
    row_weights: Given | None = None,
    num_draws: int | None = None,
    seed: int = 0,
    progress_bar: bool = True,
) -> Run:
    """Fresh draws from a changed model, by MCMC that starts from the draws of earlier runs.

    The new run is as good as a refit, so a model can follow its data from one update to the next with no loss
    of accuracy. It remembers the change, and can be saved, pooled, reweighted and updated again. Give
    changed data whole, with the old rows as well as the new.

    The parameters that are not listed here are those of `reweight`.

    Parameters
    ----------
    num_draws
        How many draws the new run is to hold in all, rounded up so that its 32 chains are equally long. The
        default is as many as make 1,000 effective draws. The chains must pass their verdict either way.

    Raises
    ------
    BiseError
        If the fresh draws fail their verdict. The message says why.

    Examples
    --------
    >>> run = bise.update(mcmc, {"y": np.r_[y, 10.0], "sigma": np.r_[sigma, 12.0]})
    >>> run.source, run.draws["z"].shape[2:]
    ('transport', (9,))
    """
    options = Options(transport="always", seed=seed, progress_bar=progress_bar)
    grid = Grid(Change.of(settings, priors, model, powers, row_weights))
    kept = 0 if num_draws is None else whole_number(num_draws, "num_draws", 1)
    # The sampler thins by dropping every second draw, so it needs room for twice the draws that it keeps.
    request = Request.of(as_pool(runs).pooled, grid, options, fresh_draws=2 * kept)
    with progress("Updating", 1, "run", options.progress_bar):
        made = draw_at(request.problem, 0, options.seed, num_draws=kept)
    if made.faults or made.run is None:
        raise BiseError(
            f"The update failed: {describe(made.faults)}. {wording.remedy(made.faults, {'transport'})}."
        )
    return made.run
