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

    `notes` are what a result should say of how they were evaluated. `extra_weights` are by site: each row's
    weight less the 1 that the program gives it, as a dense or sparse matrix `(target, row)`.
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
        """What `extra_weights` add at the pool's draws, where the block has a quick way to find that."""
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
