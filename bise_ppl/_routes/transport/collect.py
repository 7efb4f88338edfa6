"""Sampling until the draws are worth enough, and the verdict on them."""

from dataclasses import dataclass

import numpy as np

from bise_ppl._faults import Fault
from bise_ppl._model.potential import CHAINS, TRANSITIONS
from bise_ppl._routes.transport import warmup
from bise_ppl._routes.transport.chains import Chains, History
from bise_ppl._routes.transport.modes import Modes
from bise_ppl.core.islands import least_ess

# The effective size to aim at for every coordinate, and the least to accept for those, their spreads, the log
# density and the modes' shares. One chain in 32 that stays apart holds it near 100, however long they run.
AIM, ENOUGH = 1000, 400
# In transitions of a chain: the first look, the length past which ENOUGH will do, and the most in all.
FIRST, PATIENCE, MOST_TRANSITIONS = 40, 1500, 4000
# Half of the most that NUTS takes for 4 chains of 2,000 transitions.
MOST_GRADIENTS = 4e6
# The warm-up must have lasted this many autocorrelation times, which leaves under 1% of a start's offset.
BURN_IN = 2.5
# Steps are halved, at most this often, while more than this share of transitions diverge.
MOST_HALVINGS, STRAY = 2, 0.001
# A mode with a smaller share of the draws than this does not count as one.
HELD = 0.01


@dataclass
class Stretch:
    """Transitions that are all made with one tuning. Every `thin`-th is kept, and at most `most_kept`."""

    chains: Chains
    modes: Modes | None
    most_kept: int

    def __post_init__(self) -> None:
        if self.modes is not None:
            # The modes' shares are still those of the start.
            self._window()
        self._spent_before, self.history = self.chains.gradients, self._window()
        self.length, self.thin, self.divergences = TRANSITIONS, 1, int(self.history.diverging.sum())
        # The least effective size of the coordinates, and of all that is watched.
        self.bulk_ess = self.ess = 1.0

    def _window(self) -> History:
        if self.modes is None:
            return self.chains.advance(warmup.MOST_STEPS)
        parts = []
        for _ in range(TRANSITIONS):
            parts.append(self.chains.advance(warmup.MOST_STEPS, count=1))
            self.modes.jump(self.chains, parts[-1].log_density[0])
        return History.joined(parts)

    def extend(self, length: float) -> "Stretch":
        """Sample until there have been `length` transitions, and find what the draws are worth."""
        while length > self.most_kept * self.thin:
            self.history, self.thin = self.history.take(slice(None, None, 2)), 2 * self.thin
        parts = [self.history]
        while self.length < length:
            window = self._window()
            parts.append(window.take(np.flatnonzero((self.length + np.arange(TRANSITIONS)) % self.thin == 0)))
            self.length += TRANSITIONS
            self.divergences += int(window.diverging.sum())
        self.history = History.joined(parts)
        points, others = self.history.points[..., self.chains.metric.scale > 0], [self.history.log_density]
        if self.modes is not None:
            labels = self.modes.label(self.history.points)
            others += [labels == label for label in np.unique(labels)[1:]]
        self.bulk_ess = least_ess(points)
        spread = np.abs(points - np.median(points[-1], axis=0))
        self.ess = min(self.bulk_ess, least_ess(spread), least_ess(np.stack(others, axis=-1)))
        return self

    @property
    def _spent(self) -> int:
        return self.chains.gradients - self._spent_before

    @property
    def divergent_share(self) -> float:
        """The share of all transitions that diverged."""
        return self.divergences / (CHAINS * self.length)

    @property
    def wanted(self) -> float:
        """The length at which the draws should be worth enough."""
        least, aimed = self.length * 1.25 * ENOUGH / self.ess, self.length * AIM / self.bulk_ess
        return max(least, min(aimed, PATIENCE))

    @property
    def affordable(self) -> float:
        """The length at which the budget of gradients runs out."""
        return self.length * (MOST_GRADIENTS - self._spent_before) / self._spent

    def expect(self, transitions: float) -> None:
        """Have the kernel compiled, if that pays for so many more `transitions`."""
        self.chains.potential.reconsider(self._spent * transitions / self.length)

    def retuned(self, halvings: int) -> "Stretch":
        """A new stretch, for which this one was warm-up."""
        history = self.history.take(
            slice(None, None, -(-self.history.log_density.size // warmup.MOST_FITTED))
        )
        modes = self.modes.refitted(*history.cloud()) if self.modes else Modes.among(self.chains, history)
        warmup.tune(self.chains, history, modes)
        self.chains.step_sizes /= 2**halvings
        return Stretch(self.chains, modes, self.most_kept)


def collect(stretch: Stretch, max_divergences: float) -> Stretch:
    """Sample until the draws are worth enough, or that is plainly out of reach.

    Draws that came too early for how slowly the chains mix, or with too long a step, become warm-up.
    """
    # The chains have been at the target for three windows, but have jumped between its modes for one.
    burnt, halvings = (1 if stretch.modes else 3) * TRANSITIONS, 0
    stretch.extend(FIRST)
    while True:
        length, left = stretch.length, min(MOST_TRANSITIONS - burnt, stretch.affordable)
        too_slow = length >= left or (length >= 5 * FIRST and length * ENOUGH / stretch.ess > left)
        if too_slow or (halvings == MOST_HALVINGS and stretch.divergent_share > max_divergences):
            return stretch
        halve = halvings < MOST_HALVINGS and stretch.divergences > max(1, STRAY * CHAINS * length)
        if halve or burnt < BURN_IN * CHAINS * length / stretch.ess:
            burnt, halvings = burnt + length + TRANSITIONS, halvings + halve
            stretch.expect(min(stretch.wanted, left))
            stretch = stretch.retuned(halvings).extend(
                max(FIRST, min(burnt - 3 * TRANSITIONS, stretch.wanted))
            )
        elif length >= stretch.wanted:
            return stretch
        else:
            stretch.expect(min(stretch.wanted, left) - length)
            stretch.extend(min(1.1 * stretch.wanted, 4 * length, left))


def judge(stretch: Stretch, max_divergences: float) -> dict[Fault, str]:
    """The rules that the draws fail."""
    faults, finders = {}, np.zeros(0, int)
    if stretch.divergent_share > max_divergences:
        faults[Fault.DIVERGENT] = f"{stretch.divergent_share:.1%}, over max_divergences={max_divergences:g}"
    if (modes := stretch.modes) is not None:
        labels = modes.label(stretch.history.points).ravel()
        finders = modes.finders[np.bincount(labels, minlength=len(modes.finders)) > HELD * len(labels)]
    if stretch.ess < ENOUGH:
        size = f"an effective size of {stretch.ess:.0f} from {CHAINS} chains of {stretch.length}"
        faults[Fault.UNKNOWN_SHARES if len(finders) > 1 and not faults else Fault.NOT_MIXED] = size
    elif len(finders) > 2 and finders.min() == 1:
        faults[Fault.UNKNOWN_SHARES] = (
            f"one of {len(finders)} was found by a single chain, so there may be more"
        )
    return faults
