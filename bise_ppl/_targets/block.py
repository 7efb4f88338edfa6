"""Targets that are evaluated together."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from bise_ppl._model.density import Density
from bise_ppl._model.program import Program


@dataclass(frozen=True)
class Block:
    """The targets `index`, which share a program, with each one's traced settings and powers.

    `inputs` holds the traced settings. `notes` tell the user how the targets were evaluated. `extra_weights`
    gives, by site, each row's weight minus 1, since the program already counts each row once. It is a dense
    or sparse matrix `(target, row)`.
    """

    index: np.ndarray
    program: Program
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    powers: Mapping[str, np.ndarray] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    extra_weights: Mapping[str, np.ndarray | sparse.csr_array] = field(default_factory=dict)
    # If the density is smooth in the traced settings, this holds all the values that the grid gives each
    # setting, sorted. Interpolation uses them.
    smooth_ranges: Mapping[str, np.ndarray] = field(default_factory=dict)
    # This is true if `inputs` holds a data set for each target.
    of_data_sets: bool = False

    def take(self, rows: np.ndarray | slice) -> "Block":
        """Some of the targets."""
        return replace(
            self,
            index=self.index[rows],
            inputs={name: values[rows] for name, values in self.inputs.items()},
            powers={name: values[rows] for name, values in self.powers.items()},
            extra_weights={site: values[rows] for site, values in self.extra_weights.items()},
        )

    def weighted_rows(self) -> np.ndarray | None:
        """What `extra_weights` add to the log density at the pool's draws. None if there is no shortcut."""
        return None

    @property
    def density(self) -> Density:
        """The targets' log density."""
        return self.program.density(self.powers)


@dataclass(frozen=True)
class Invalid:
    """Targets at which the model cannot run on the runs' draws."""

    index: np.ndarray
    error: Exception
