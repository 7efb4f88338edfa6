"""The few rounded columns that a paper prints."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bise_ppl._report import frames, text
from bise_ppl._report.page import NO_MATHS
from bise_ppl._report.study import Study
from bise_ppl._report.tree import ResultTree, is_event
from bise_ppl._result.quantities import Names

_NUMBERS = re.compile(r"[-+\d.e\[\], ]*|-?inf")


def _markdown(cell: str) -> str:
    """Escape what Markdown would act on. An underscore inside a word, and plain brackets, are safe."""
    return re.sub(r"[\\`*|<>$&~]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]", r"\\\g<0>", cell).replace("\n", " ")


def _latex(cell: str) -> str:
    # After the line break that ends a row, a bracket or a star would be read as its option.
    return ("{}" if cell.startswith(("[", "*")) else "") + text.as_latex(cell)


class TextFrame(pd.DataFrame):
    """A data frame of text, which stays as it is written in LaTeX, Markdown and HTML.

    Its exports leave out an index that has no name. `to_latex(escape=False)` leaves the cells alone.
    """

    @property
    def _constructor(self) -> type["TextFrame"]:
        return TextFrame

    def _escaped(self, escape: Callable[[str], str]) -> pd.DataFrame:
        def of(value: Any) -> Any:
            return escape(value) if isinstance(value, str) else value

        frame = pd.DataFrame(self).map(of).rename(index=of, columns=of)
        return frame.rename_axis(index=of, columns=of)

    def _has_named_index(self) -> bool:
        return any(name is not None for name in self.index.names)

    def _alignment(self) -> list[str]:
        numeric = [all(_NUMBERS.fullmatch(str(cell)) for cell in column) for _, column in self.items()]
        return ["right" if each else "left" for each in numeric]

    def to_latex(
        self, buf: Any = None, *, columns: Any = None, escape: bool | None = None, **options: Any
    ) -> Any:
        """As `pandas.DataFrame.to_latex`, with every cell and heading escaped."""
        frame = self if columns is None else self[list(columns)]
        index = options.setdefault("index", self._has_named_index())
        sides = ["left"] * frame.index.nlevels + frame._alignment() if index else frame._alignment()
        options.setdefault("column_format", "".join(side[0] for side in sides))
        return frame._escaped(str if escape is False else _latex).to_latex(buf, escape=False, **options)

    def to_markdown(self, buf: Any = None, **options: Any) -> Any:
        """As `pandas.DataFrame.to_markdown`, with every cell escaped and its trailing zeros kept."""
        if not options.setdefault("index", self._has_named_index()) and len(self):
            options.setdefault("colalign", self._alignment())
        return self._escaped(_markdown).to_markdown(buf, **{"disable_numparse": True, **options})

    def to_html(self, buf: Any = None, **options: Any) -> Any:
        """As `pandas.DataFrame.to_html`, with dollar signs kept from a notebook's typesetting."""
        return pd.DataFrame(self).to_html(
            buf, **{"index": self._has_named_index(), "classes": NO_MATHS, **options}
        )

    def _repr_html_(self) -> str:
        return self.to_html(max_rows=pd.get_option("display.max_rows"))


def _rounded(values: np.ndarray, errors: np.ndarray | float) -> np.ndarray:
    return np.vectorize(text.rounded, otypes=[object])(values, errors)


def _verdicts(reliable: np.ndarray) -> np.ndarray:
    return np.where(reliable, "reliable", "unreliable").astype(object)


def of_targets(targets: ResultTree, var_names: Names | None) -> TextFrame:
    """The mean with its Monte Carlo error, the sd, the credible interval, any shift, and the verdict."""
    quantities = targets.sites.pick(var_names)
    statistics = targets.statistics(quantities)
    heavy = statistics["heavy_tailed"] == 1

    def moment(values: np.ndarray, errors: np.ndarray) -> np.ndarray:
        return _rounded(np.where(heavy, np.nan, values), errors)

    columns = {name: moment(statistics[name], statistics[f"mcse_{name}"]) for name in ("mean", "sd")}
    if heavy.any():
        columns["median"] = _rounded(statistics["q50"], statistics["mcse_q50"])
    if (events := is_event(statistics)).all():
        del columns["sd"]
    else:
        columns["sd"] = np.where(events, text.MISSING, columns["sd"])
        intervals = np.reshape(text.intervals(statistics, targets.interval.ends), heavy.shape)
        columns[f"{targets.interval.level} interval"] = np.where(events, text.MISSING, intervals)
    columns["MCSE of mean"] = moment(statistics["mcse_mean"], statistics["mcse_mean"])
    verdicts = np.where(heavy, "heavy tail", "reliable")
    if targets.has_base:
        shifts = targets.shifts(quantities)
        columns["shift"] = moment(shifts["shift"], shifts["mcse_shift"])
        columns["MCSE of shift"] = moment(shifts["mcse_shift"], shifts["mcse_shift"])
        verdicts = np.where(targets.trusted("shift")[..., None], verdicts, "unreliable base")
    columns["verdict"] = np.where(targets.reliable[..., None], verdicts, "unreliable")
    keys = {axis.name: np.array(axis.labels, object) for axis in targets.axes}
    return TextFrame(frames.tidy(keys, [each.name for each in quantities], columns))


def of_study(study: Study, var_names: Names | None) -> TextFrame:
    """The sensitivities and their diagnosis, or the derivatives and their errors, with the verdict."""
    quantities = study.sites.pick(var_names)
    names, verdicts = [each.name for each in quantities], _verdicts(study.columns["reliable"])
    if study.kind == "component":
        values, diagnoses = study.sensitivities(quantities)
        columns = {name: _rounded(each, text.SENSITIVITY_PRECISION) for name, each in values.items()}
        return TextFrame(frames.tidy({}, names, columns | {"diagnosis": diagnoses, "verdict": verdicts[:1]}))
    statistics, columns = study.statistics(quantities), {}
    for name in ("derivative", "standardized"):
        error = statistics[f"mcse_{name}"]
        columns |= {name: _rounded(statistics[name], error), f"MCSE of {name}": _rounded(error, error)}
    return TextFrame(frames.tidy({study.kind: study.names}, names, columns | {"verdict": verdicts[:, None]}))


def of_reading(frame: pd.DataFrame) -> TextFrame:
    """A reading's frame without its message. A number is rounded by its error or its interval, if any."""
    columns: dict[str, Iterable[str]] = {}
    for name in frame.columns.drop("message"):
        values, stem = frame[name].to_numpy(), re.sub("(^|_)(value|lower|upper)$", "", name)
        lower, upper = (f"{stem}_{end}".lstrip("_") for end in ("lower", "upper"))
        if values.dtype.kind != "f":
            columns[name] = list(map(str, values))
        elif (error := f"mcse_{name.removeprefix('mcse_')}") in frame:
            columns[name] = _rounded(values, frame[error].to_numpy())
        elif lower in frame and upper in frame:
            # A bound lies about two errors from its estimate, and the other one may be infinite.
            estimate = frame[stem or "value"]
            reach = np.fmin(estimate - frame[lower], frame[upper] - estimate)
            columns[name] = _rounded(values, reach.to_numpy() / 2)
        else:
            columns[name] = _rounded(values, 0.0)
    return TextFrame(columns)


def of_tipping_point(frame: pd.DataFrame, attrs: Mapping[str, Any]) -> TextFrame:
    """What crosses which threshold, where, and that place's Monte Carlo interval."""
    rounded = of_reading(frame)
    interval = "[" + rounded["lower"] + ", " + rounded["upper"] + "]"
    labels = rounded.iloc[:, : list(rounded).index("value")].rename(columns=lambda name: f"at {name}")
    return TextFrame(
        {
            "quantity": f"{attrs['statistic']} of {attrs['var_name']}",
            "threshold": f"{attrs['threshold']:g}",
            **labels,
            f"{attrs['dim']} at crossing": rounded["value"],
            f"{100 * attrs['prob']:g}% Monte Carlo interval": interval,
            "crossings": rounded["crossings"],
        }
    )
