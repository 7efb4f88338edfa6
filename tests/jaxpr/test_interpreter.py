"""NumPy against XLA: on each rule, out of range too, and on NumPyro's densities with their gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.scipy import special

from bise_ppl._jaxpr.equations import apply_inlined, flattened
from bise_ppl._jaxpr.haste import Ways
from bise_ppl._jaxpr.interpreter import axes, control, elementwise, indexing, matrices, planner
from bise_ppl._jaxpr.versions import enable_x64

RNG = np.random.default_rng(0)
EDGES = np.array([0, 1, -1, 0.5, -0.5, 2.5, -2.5, 3, -7, 0.3, -0.9, 41.7, 3e9, -3e9, np.inf, -np.inf, np.nan])
WHOLE = np.int32([0, 1, -1, 2, -2, 7, -7, 31, 40, 2**31 - 1, -(2**31)])
CUBE, WIDE = RNG.normal(size=(3, 4, 5)), RNG.normal(size=(1500, 3))
# Indices before, inside and past an axis, one of them twice.
AT = np.int32([[-9, -1, 0], [2, 2, 11]])


@pytest.fixture
def left_to_jax(monkeypatch):
    names, by_jax = [], planner._by_jax
    monkeypatch.setattr(planner, "_by_jax", lambda step: names.append(step.primitive.name) or by_jax(step))
    return names


def assert_as_xla(function, first, *others, x64=False, slack=1):
    """`first` is fixed, so what follows from it alone is computed once for both calls."""
    ways, tolerance = Ways(function), slack * (1e-12 if x64 else 1e-5)
    with enable_x64(x64), jax.default_matmul_precision("highest"):
        first, *others = jax.tree.map(lambda x: np.array(jnp.asarray(x)), [first, *others])
        for array in jax.tree.leaves([first, others]):
            array.flags.writeable = False
        run, theirs = ways.interpreted(first, *others).given(first), ways.hasty(first, *others)
        run(*others)
        ours = run(*others)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for (path, mine), right in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True):
        close = partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
        check = close if right.dtype.kind == "f" else np.testing.assert_array_equal
        check(mine, np.asarray(right), err_msg=str(path), strict=True)


def of_floats(x, y):
    unary = (
        "abs neg sign square ceil floor is_finite rsqrt sqrt acos acosh asin asinh atan atanh cos cosh exp"
    )
    unary += (
        " expm1 log log1p logistic sin sinh tan tanh erf erf_inv erfc lgamma one_minus_square sinpi cospi"
    )
    binary = "add sub mul div rem max min pow atan2 nextafter eq ne ge gt le lt"
    results = {name: getattr(lax, name)(x) for name in unary.split() if hasattr(lax, name)}
    results |= {name: getattr(lax, name)(*jnp.broadcast_arrays(x, y)) for name in binary.split()}
    # At 0, JAX's releases differ on NaN or minus infinity.
    results["digamma"] = lax.digamma(jnp.where(x == 0, 0.01, x))
    results |= {f"power {power}": x**power for power in (-3, -1, 0, 1, 2, 5)}
    results |= {f"round {method}": lax.round(x, method) for method in lax.RoundingMethod}
    results |= {kind: x.astype(kind) for kind in ("int32", "uint8", "bool", "float32")}
    results["polynomial"] = lax.polynomial(x, [1.0, -2.0, 0.5]) if hasattr(lax, "polynomial") else None
    bits = lax.bitcast_convert_type(jnp.nan_to_num(x), f"int{8 * x.dtype.itemsize}")
    return results | {"clamp": lax.clamp(-1.0, x, x[5, 0]), "bits": bits, "where": jnp.where(x < y, x, y)}


def of_integers(x, y):
    names = "add sub mul div rem max min bitwise_and bitwise_or bitwise_xor shift_right_arithmetic"
    results = {name: getattr(lax, name)(*jnp.broadcast_arrays(x, y)) for name in names.split()}
    flags = (x > 0) & ~(y > 1) | (x < y) ^ (x == 2)
    return results | {"others": [abs(x), -x, ~x, jnp.sign(x), x**3, x.astype("uint8"), x * 1.5, flags]}


def choices(wide, _):
    row = wide[0]
    masks = wide > 0, wide > -9, wide > 9, row > -9, row[0] > 0, row[0] < 0, wide[:, :1] > 9
    cases = (wide, -jnp.inf), (0.0, wide), (row, 1.0), (wide, -wide), (wide > 1, wide < 0), (3, jnp.arange(3))
    return [jnp.where(mask, yes, no) for mask in masks for yes, no in cases]


def layouts(x, row):
    # A broadcast that was put off must be made before any of these.
    wide = jnp.broadcast_to(row[:, None], x.shape)
    return [
        [
            *(each.reshape(6, 10), each.transpose(2, 0, 1), each[::-1, 1:4:2, :1].squeeze(2), each[:, :0]),
            *(jnp.split(each, [1, 3], 1), jnp.concatenate([each, x], 1), jnp.stack([each, x], 2)),
            lax.pad(each, row[0], [(1, 2, 1), (-1, 1, 0), (2, -3, 2)]),
            jnp.unstack(each, axis=1),
            each + lax.broadcasted_iota(x.dtype, x.shape, 1),
        ]
        for each in (x, wide)
    ]


def reductions(x, wide):
    holed = jnp.where(x > 1, jnp.nan, x)
    names = "sum", "prod", "max", "min", "argmax", "argmin"
    return [
        [getattr(jnp, name)(each, 1) for name in names for each in (x, holed, wide, (3 * x).astype("int32"))],
        [wide.mean(0), x.sum((0, 2)), x[:0].sum(0), (x > 0).any(2), (wide > -1).all(1), (x > 0).sum()],
        [x.sum(2), x.sum((0, 1)), x.sum((1, 2)), x.sum(), x[:, :1].sum(1), jnp.log(x > 0).sum(1)],
        [jnp.broadcast_to(x[0, 0], x.shape).sum(1), lax.cumsum(x, 1, reverse=True), lax.cumprod(x, 2)],
    ]


def products(x, y):
    forms = "abc,abc->b", "abc,dbe->bacde", "abc,dec->abde", "abc,abd->acd", "abc,abc->", "abc,def->abcdef"
    return [jnp.einsum(form, x, y) for form in forms], x[0, 0] @ y[0].T, x[0, :, :0] @ y[0, :0]


def lookups(x, at):
    def each(x, at):
        results = [lax.dynamic_slice_in_dim(x, at[0, 2] + start, 2) for start in (-9, 1, 9)]
        results += [lax.dynamic_update_slice_in_dim(x, -x[:2], at[0, 2] + start, 0) for start in (-9, 1, 9)]
        for mode in ("clip", "fill", "promise_in_bounds"):
            for where in (x.at[at], x.at[:, at[1]], x.at[at[0], 1:3], x.at[at[0], at[1]]):
                results += [where.get(mode=mode), where.add(where.get(mode="clip"), mode=mode)]
                results.append(where.set(5.0, mode=mode))
        return results

    many = jnp.stack([at, at + 1, -at])
    scalars = [jnp.zeros(()).at[...].set(x.sum()), x.sum().at[None].add(1.0)]
    return scalars, each(x[0], at), jax.vmap(each, (0, None))(x, at), jax.vmap(each)(x, many)


def loops(row, x):
    def step(carry, each):
        return jnp.tanh(carry * jnp.exp(row) + each), (carry.sum(), 1.0)

    def total(x):
        last, (sums, _) = lax.scan(step, jnp.zeros(4), x.T, reverse=True)
        return last @ row + sums[1]

    doubled = lax.while_loop(lambda c: abs(c).max() < 50 * abs(row[0]), lambda c: 2 * c + row[1], x)
    branches = [lambda x: x + row[0], jnp.sin, lambda x: x * 0]
    chosen = [lax.switch((x[0, 0, 0] > 9) + at, branches, x) for at in (-1, 1, 7)]
    return jax.vmap(jax.value_and_grad(total))(x), doubled, chosen, lax.scan(step, row, x[0].T[:0])


def triangles(x, y):
    square = x @ x.mT + jnp.eye(4) * jnp.array([1.0, 1.0, -50.0])[:, None, None]
    root = jnp.linalg.cholesky(square)
    options = "left_side", "lower", "transpose_a", "unit_diagonal"
    forms = [dict(zip(options, map(bool, form), strict=True)) for form in np.ndindex(2, 2, 2, 2)]
    solved = [lax.linalg.triangular_solve(square / 4, y[..., :4], **form) for form in forms]
    return root, solved, lax.linalg.triangular_solve(root[0], y[0], left_side=True, lower=True)


CASES = {
    of_floats: (EDGES[:, None], EDGES),
    of_integers: (WHOLE[:, None], WHOLE),
    choices: (WIDE, 0.0),
    layouts: (CUBE, CUBE[0, :, 0]),
    reductions: (CUBE, WIDE),
    products: (CUBE, CUBE[::-1]),
    lookups: (CUBE, AT),
    loops: (CUBE[0, :, 0], CUBE),
    triangles: (CUBE, CUBE[::-1]),
}


@pytest.mark.parametrize(
    ("function", "x64"), [*((each, False) for each in CASES), (of_floats, True), (triangles, True)]
)
def test_the_rules_give_what_xla_gives(function, x64, left_to_jax):
    assert_as_xla(function, *CASES[function], x64=x64)
    assert not left_to_jax


def test_every_rule_that_this_jax_can_reach_has_a_case():
    def name_of(step):
        return step.primitive.name

    met = {name_of(step) for each, given in CASES.items() for step in flattened(jax.make_jaxpr(each)(*given))}
    rules = {name for module in (axes, control, elementwise, indexing, matrices) for name in module.RULES}
    rules |= indexing.LOCATED_RULES.keys()
    newer = {"cospi", "one_minus_square", "polynomial", "sinpi", "stack", "unstack"}
    assert rules - met <= (set() if jax.__version_info__ >= (0, 12) else newer)


def test_jax_runs_what_has_no_rule(left_to_jax):
    def function(x, y):
        squares = jax.vmap(lambda y: lax.while_loop(lambda c: c < 9, lambda c: 1 + c * c, y))(y)
        return jnp.sort(x), special.i0e(x), x.at[1].apply(jnp.cos), (x.astype("float16") * 2).sum(), squares

    assert_as_xla(function, CUBE[0, 0], CUBE[1, 1], slack=100)
    assert {"sort", "bessel_i0e", "scatter", "mul", "while"} <= set(left_to_jax)


def test_jax_runs_an_equation_with_a_parameter_that_its_rule_lacks(left_to_jax):
    newer = Primitive("neg")
    newer.def_abstract_eval(lambda x, times: x)
    jax.interpreters.mlir.register_lowering(
        newer, jax.interpreters.mlir.lower_fun(lambda x, times: -times * x, multiple_results=False)
    )
    assert_as_xla(lambda _, x: newer.bind(x, times=3), 0.0, CUBE)
    assert left_to_jax == ["neg"]


@pytest.mark.parametrize("rows", [1000, 200_000])
def test_long_float32_sums_are_accurate_along_any_axis(rows):
    x = np.full((rows, 2), 0.1, "float32")
    sums = Ways(lambda _, x: [x.sum(0), x.T.sum(1), x.sum() / 2, jnp.ones(rows) @ x, jnp.cumsum(x, 0)[-1]])
    for total in sums.interpreted((), x).given(())(x):
        np.testing.assert_allclose(total, rows / 10, rtol=5e-7)


@pytest.mark.parametrize("edges", [[], [-1, -2, np.inf, np.nan]])
def test_log1p_of_a_large_array_keeps_its_digits_at_any_size(edges):
    x = np.r_[np.geomspace(1e-30, 1e30, 3000), -np.geomspace(1e-30, 0.999, 3000), 0, edges].astype("float32")
    found = Ways(lambda _, x: jnp.log1p(x)).interpreted((), x).given(())(x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, np.log1p(x, dtype=float), rtol=6e-7)


def test_short_calls_are_written_out_and_keep_their_derivatives():
    def function(x):
        return jnp.where(x > 0, x, 2.0) * jax.nn.relu(x) + jax.nn.softplus(x)

    x = np.float32([-1, 0, 3])
    body = jax.make_jaxpr(function)(x).jaxpr
    inlined = jax.grad(lambda x: apply_inlined(body, [x])[0].sum())
    np.testing.assert_allclose(inlined(x), 2 * x * (x > 0) + 1 / (1 + np.exp(-x)), rtol=1e-6)
    again = jax.make_jaxpr(lambda x: apply_inlined(body, [x]))(x)
    assert "_where" in str(body)
    assert "_where" not in str(again)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU may keep subnormal numbers")
@pytest.mark.parametrize(("x64", "low"), [(False, -80), (True, -700)])
def test_what_underflows_is_zero(x64, low):
    def function(_, x):
        small = jnp.exp(x), jax.nn.sigmoid(x), jnp.exp(x / 2) * jnp.exp(x / 2 - 0.1), 3.0 ** (0.9 * x)
        # Without the factor, XLA may rewrite log(exp(x)) as x.
        return [(p > 0, jnp.log(p), special.entr(p), p**0.01) for p in 1.5 * jnp.stack(small)]

    assert_as_xla(function, 0.0, low - np.array([0.0, 12, 20, 100]), x64=x64)


def test_keys_callbacks_and_open_loops_never_seem_soon():
    def is_sooner(function):
        return Ways(lambda _, x: function(x)).interpreted((), np.float32(1)).is_sooner(1)

    assert is_sooner(jnp.sin)
    assert not is_sooner(lambda x: x + jax.random.normal(jax.random.key(0)))
    assert not is_sooner(lambda x: jax.pure_callback(np.sin, x, x))
    assert not is_sooner(lambda x: lax.while_loop(lambda c: c < 9, lambda c: c + 1, x))


FAMILIES = {
    "bounded": lambda a, b: [
        *(dist.Beta(a, b), dist.Kumaraswamy(a, b), dist.Uniform(-a, b), dist.VonMises(a, b)),
        *(dist.TruncatedNormal(a, b, low=0.0, high=4.0), dist.Dirichlet(jnp.stack([a, b, a]))),
    ],
    "unbounded": lambda a, b: [
        *(dist.StudentT(3 * a, a, b), dist.Laplace(a, b), dist.Gumbel(a, b), dist.Logistic(a, b)),
        *(dist.Gamma(a, b), dist.Weibull(a, b), dist.LogNormal(a, b), dist.HalfCauchy(b), dist.Pareto(a, b)),
    ],
    "joint": lambda a, b: [
        *(dist.MultivariateNormal(a, a * jnp.eye(3) + b), dist.LKJCholesky(3, a)),
        dist.GaussianRandomWalk(a, 5),
        dist.MixtureSameFamily(dist.Categorical(logits=jnp.stack([a, b])), dist.Normal(jnp.stack([b, -a]))),
    ],
    "discrete": lambda a, b: [
        *(dist.Poisson(a), dist.Binomial(9, logits=a - b), dist.Bernoulli(special.ndtr(a - b))),
        *(dist.OrderedLogistic(a, jnp.stack([-b, b])), dist.ZeroInflatedPoisson(a / 4, b)),
    ],
}


@pytest.mark.parametrize("name", FAMILIES)
def test_numpyros_densities_and_gradients(name):
    def log_density(free, parameters):
        parts = []
        for each in FAMILIES[name](*parameters):
            if each.is_discrete:
                value = jnp.arange(2)
            else:
                onto = dist.biject_to(each.support)
                shape = onto.inverse_shape(each.shape())
                value = onto(free[: np.prod(shape, dtype=int)].reshape(shape))
            parts.append(each.log_prob(value).sum())
        return sum(parts), parts

    function = jax.vmap(jax.grad(log_density, (0, 1), has_aux=True))
    free, parameters = RNG.normal(size=(6, 5)), RNG.uniform(0.5, 3, (6, 2))
    assert_as_xla(lambda _, *given: function(*given), 0.0, free, parameters, slack=30)
