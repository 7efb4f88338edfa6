"""Which sites have rows to leave out, and the errors to raise where the model leaves that unclear."""

from collections.abc import Sequence

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model import observations
from bise_ppl._model.parts import Role, rows_key
from bise_ppl._model.program import Program
from bise_ppl._model.settings import show
from bise_ppl._targets.change import as_names


def _is_one_number(program: Program, name: str) -> bool:
    return program.graph.shapes[rows_key(program.graph, name)].size == 1


def default_sites(program: Program, option: str, *, summed: bool) -> list[str]:
    """The sites that have rows, and with `summed` also the likelihoods that are one number.

    A refusal tells the user to name the sites with the argument `option`.
    """
    parts = program.parts
    # A factor that is one number has no rows, whether it is a prior or a likelihood.
    doubtful = [name for name in parts.named(Role.AMBIGUOUS) if program.sites[name].kind == "factor"]
    settled = [name for name in doubtful if _is_one_number(program, name)]
    parts.refuse_ambiguous(f"Name the sites that hold data with {option}=.", settled)
    for factor, other in parts.lookalikes.items():
        raise BiseError(
            f"The factor {factor!r} has as many terms as {other!r} has rows, and could be part of those rows "
            f"or hold more. If it is part of them, put both in one plate. If not, name both in {option}=."
        )
    _check_summed_factors(program, option)
    names = parts.named(Role.ROWS, Role.SUMMED) if summed else parts.named(Role.ROWS)
    return [name for name in names if not _is_constant(program, name)]


def named_sites(program: Program, site: str | Sequence[str], option: str) -> list[str]:
    """The sites that the user names with the argument `option`, without factors that belong to their rows."""
    parts = program.parts
    known = [name for name in program.named("observed", "factor") if name in parts.roles]
    joints = {member: name for name in known for member in program.sites[name].members}
    names = list(dict.fromkeys(joints.get(name, name) for name in as_names(site, option)))
    if not names:
        raise BiseError(f"{option} must be a name or a list of names, not {show(site)}.")
    unknown = [name for name in names if name not in known]
    if unknown:
        raise unknown_name("observed site", unknown[0], known)
    return [name for name in names if parts.hosts.get(name) not in names]


def _is_constant(program: Program, name: str) -> bool:
    return program.parts.roles[name] is Role.SUMMED and not program.graph.depends_on(("term", name))


def check_constants(program: Program) -> None:
    """Refuse to score rows if a constant factor may be their Jacobian, which the scores would omit."""
    parts, graph = program.parts, program.graph
    if all(program.sites[name].support == "integer" for name in parts.named(Role.ROWS)):
        # The probability of a discrete value has no Jacobian.
        return
    for factor in parts.named(Role.SUMMED):
        if _is_constant(program, factor) and observations.value_of(graph, ("term", factor), {}).any():
            raise BiseError(
                f"The factor {factor!r} is a constant that belongs to no row. If it is a Jacobian, give it a "
                "term for each row. If it is no part of the scores, name the sites to score with site=."
            )


def _check_summed_factors(program: Program, option: str) -> None:
    """Refuse a factor that may be a part of each row of some site, summed over those rows."""
    parts, graph = program.parts, program.graph
    observed = [name for name in parts.named(Role.ROWS) if ("observed", name) in graph.ids]
    for factor in parts.named(Role.SUMMED, Role.AMBIGUOUS):
        reads = graph.depends_on(("term", factor))
        if not reads or ("log factor", factor) not in graph.ids:
            continue
        alike = [name for name in observed if reads <= graph.depends_on(("term", name))]
        transformed = [name for name in alike if reads <= graph.depends_on(("observed", name))]
        transformed = [name for name in transformed if name not in parts.imputed]
        if transformed:
            part, name = "Jacobian", transformed[0]
        elif alike and observations.is_never_negative(graph, factor, {}):
            part, name = "constant of truncation", alike[0]
        else:
            continue
        raise BiseError(
            f"The factor {factor!r} may be the {part} of {name!r}, summed over the rows. Give it a term for "
            f"each row, or if it is no part of them, name the sites that hold rows with {option}=."
        )


def too_few_rows(program: Program, names: Sequence[str]) -> BiseError:
    """The error for sites `names` that have too few rows to leave one out."""
    if not names and not program.parts.likelihood:
        return BiseError("The model has no observations at these settings. Give it its data in settings.")
    if not all(_is_one_number(program, name) for name in names):
        return BiseError(f"Fewer than two rows of {names} are data: the others are masked or imputed.")
    names = names or program.parts.likelihood
    hidden = [each for name in names for each in program.sites[name].summed_out]
    if any(program.sites[name].stacked for name in hidden):
        way_out = (
            "Its discrete sites are summed out along a scan. Run the forward algorithm in that scan, with a "
            "factor for each step's log probability given the earlier steps. future= then scores the steps."
        )
    elif hidden:
        way_out = "Put each discrete site that is summed out in the plate of the rows."
    else:
        way_out = (
            "Give factor() its terms unsummed, or write a joint distribution as each row given the last."
        )
    shown = ", ".join(map(repr, names))
    return BiseError(f"The likelihood of {shown} is one number, so it has no rows to leave out. {way_out}")
