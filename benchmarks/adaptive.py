"""Do the estimators converge, and does Proposition 1's bound hold, when θ_i adapts to the data?

Run it as `python benchmarks/adaptive.py`. Actions are N(θ_i, 1) and pay sign(a). The target is θ = 0, where
the expected payment is 0. Each rule picks the next θ_i from the past, in many independent repeats at once.
"""

import jax
import numpy as np
import numpyro.distributions as dist

import bise_ppl as bise

METHODS = ("balanced", "normalized_balanced")
FAR = 30.0


def at_random(rng, thetas, actions):
    """The control: no adaptation, so the bound is a theorem."""
    return rng.uniform(-3, 3, thetas.shape[1])


def follow_the_action(rng, thetas, actions):
    return np.clip(actions[-1], -3, 3)


def climb_the_payment(rng, thetas, actions):
    """Stochastic gradient ascent on the payment, less θ² / 4."""
    return thetas[-1] + 0.2 * (np.sign(actions[-1]) * (actions[-1] - thetas[-1]) - thetas[-1] / 2)


def leave_if_two_agree(rng, thetas, actions):
    """Draw twice at 0, and leave for good if the payments agree. The MSE tends to 1/2, the bound to 1/4."""
    return np.where(actions[0] * actions[1] > 0, FAR, 0.0) if len(actions) > 1 else thetas[-1]


RULES = (at_random, follow_the_action, climb_the_payment, leave_if_two_agree)


def simulate(rule, samples, repeats):
    rng = np.random.default_rng(0)
    thetas, actions = np.zeros((2, samples, repeats))
    for i in range(samples):
        thetas[i] = rule(rng, thetas[:i], actions[:i]) if i else 0.0
        actions[i] = rng.normal(thetas[i])
    return thetas, actions


def experiments(method):
    def one(thetas, actions):
        payments = jax.numpy.sign(actions)
        return bise.estimate_array(
            dist.Normal, 0.0, thetas, actions, payments, method=method, payment_bound=1
        )

    return jax.jit(jax.vmap(one, in_axes=1))


def measure(counts=(10, 100, 1_000), repeats=10_000) -> dict:
    """By rule, method and sample count: the RMS error, and the MSE over the mean bound with its error."""
    runners, figures = {method: experiments(method) for method in METHODS}, {}
    for rule in RULES:
        thetas, actions = simulate(rule, max(counts), repeats)
        for method, run in runners.items():
            for count in counts:
                result = run(thetas[:count], actions[:count])
                squares, bounds = np.asarray(result.estimate, float) ** 2, np.asarray(result.mse_bound, float)
                ratio = squares.mean() / bounds.mean()
                figures[rule.__name__, method, count] = {
                    "rmse": np.sqrt(squares.mean()),
                    "ratio": ratio,
                    "ratio_se": (squares - ratio * bounds).std() / bounds.mean() / np.sqrt(repeats),
                }
    return figures


if __name__ == "__main__":
    print(f"{'rule':<20}{'method':<22}{'samples':>8}{'RMS error':>11}  MSE / bound")
    for (rule, method, count), row in measure().items():
        ratio = f"{row['ratio']:.2f} ± {row['ratio_se']:.2f}"
        print(f"{rule:<20}{method:<22}{count:>8}{row['rmse']:>11.3f}  {ratio}")
