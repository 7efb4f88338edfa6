"""Other ways to go from the old draws to the target. Each gives draws, and the gradients that it took.

Both need a change that keeps the latent sites. `smc` needs `pip install blackjax`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import constrain_fn, potential_energy, unconstrain_fn

PARTICLES, MOVES, LEAPFROG_STEPS = 1000, 5, 8


def _old_points(study, mcmc):
    draws = {name: mcmc.get_samples()[name] for name in mcmc.last_state.z}
    return jax.jit(jax.vmap(lambda draw: unconstrain_fn(study.model, (), study.settings, draw)))(draws)


def smc(study, mcmc, settings):
    """BlackJAX's adaptive tempered SMC, whose HMC takes its dense metric from the old draws."""
    import blackjax

    old = _old_points(study, mcmc)
    unravel = ravel_pytree(jax.tree.map(lambda value: value[0], old))[1]
    points = jax.vmap(lambda point: ravel_pytree(point)[0])(old)

    def log_density(point, settings):
        return -potential_energy(study.model, (), settings, unravel(point))

    tuning = {
        "step_size": 0.5 * points.shape[1] ** -0.25,
        "inverse_mass_matrix": jnp.cov(points.T),
        "num_integration_steps": LEAPFROG_STEPS,
    }
    sampler = blackjax.adaptive_tempered_smc(
        lambda point: log_density(point, study.settings),
        lambda point: log_density(point, settings) - log_density(point, study.settings),
        blackjax.hmc.build_kernel(),
        blackjax.hmc.init,
        blackjax.smc.extend_params(tuning),
        blackjax.smc.resampling.systematic,
        target_ess=0.5,
        num_mcmc_steps=MOVES,
    )
    state, step, stages = sampler.init(points[:: len(points) // PARTICLES]), jax.jit(sampler.step), 0
    while state.tempering_param < 1 and stages < 100:
        state, stages = step(jax.random.key(stages), state)[0], stages + 1
    kept = state.particles[blackjax.smc.resampling.systematic(jax.random.key(0), state.weights, PARTICLES)]
    draws = jax.jit(jax.vmap(lambda point: constrain_fn(study.model, (), settings, unravel(point))))(kept)
    return jax.tree.map(np.asarray, draws), stages * PARTICLES * MOVES * LEAPFROG_STEPS


def warm_nuts(study, mcmc, settings):
    """NumPyro's NUTS as 32 vectorised chains, which start at old draws and take their dense metric."""
    old = _old_points(study, mcmc)
    metric = jnp.cov(jax.vmap(lambda point: ravel_pytree(point)[0])(old).T)
    kernel = NUTS(study.model, dense_mass=True, inverse_mass_matrix=metric, adapt_mass_matrix=False)
    warm = MCMC(
        kernel, num_warmup=40, num_samples=50, num_chains=32, chain_method="vectorized", progress_bar=False
    )
    start = jax.tree.map(lambda value: value[::125], old)
    warm.run(jax.random.key(0), init_params=start, extra_fields=["num_steps"], **settings)
    draws = {name: np.asarray(warm.get_samples()[name]) for name in old}
    return draws, int(warm.get_extra_fields()["num_steps"].sum() * 90 / 50)
