"""The rows of the tables in docs/benchmarks.md, from the timings by name."""


def _number(value):
    """Two significant digits: timings repeat no better."""
    return f"{float(f'{value:.2g}'):,g}"


def _seconds(value):
    return f"{_number(value)} s"


def _sweeps(found):
    def against(peer, ours):
        return lambda timing: f"{_number(timing[peer] / timing[ours])}×"

    def count(key):
        return lambda timing: f"{timing[key]:,.0f}"

    rows = {
        "cold": lambda timing: _seconds(timing["cold"]),
        "warm": lambda timing: _seconds(timing["warm"]),
        "cold, against refits as users write them": against("refits", "cold"),
        "cold, against refits with `jit_model_args`": against("refits, jit_model_args", "cold"),
        "cold, against refits wholly under `jax.jit`": against("refits, all under jit", "cold"),
        "warm, against a hand-written loop": against("loop", "warm"),
        "targets that were reliable and probed": count("reliable and probed"),
        "`ess` of the median target": count("median ess"),
        "`ess` of the worst target": count("least ess"),
        "median effective size of a refit": count("median ess of a refit"),
    }
    return [{"": row, **{case: cell(timing) for case, timing in found.items()}} for row, cell in rows.items()]


def _others(found):
    one, pool, paper = found["one target"], found["pool"], found["estimate"]
    jobs = [
        ("one `reweight` of the logistic model, cold", one["cold"], "one refit", one["refit"]),
        ("the same", one["cold"], "one refit under `jax.jit`", one["refits, all under jit"]),
        ("a `Pool` of 20 runs of 4,000 draws, cold", pool["cold"], "pymbar", pool["pymbar, cold"]),
        ("the same, warm", pool["warm"], "pymbar", pool["pymbar, warm"]),
        ("its normalising constants alone", pool["constants alone"], "pymbar", pool["pymbar, warm"]),
        ("100 targets from that pool, warm", pool["means, warm"], "pymbar's means", pool["pymbar, means"]),
        ("`estimate`, 1,000 θ by 100,000 samples, cold", paper["cold_s"], "NumPy", paper["numpy_s"]),
        ("the same, warm", paper["warm_s"], "NumPy", paper["numpy_s"]),
    ]
    return [
        {
            "job": job,
            "ours": _seconds(ours),
            "peer": f"{peer}, {_seconds(theirs)}",
            "speed": f"{_number(theirs / ours)}×",
        }
        for job, ours, peer, theirs in jobs
    ]


def _limits(found):
    setting, many, rows = found["likelihood setting"], found["many latent values"], found["appended rows"]
    student = "1,000 degrees of freedom of a Student-t likelihood: 5,000 rows, 20 coefficients"
    product = "one float64 matrix product of those sizes"
    jobs = [
        (student, setting["likelihood"], "1,000 prior scales", setting["prior"]),
        ("40 of them by 25 scales of its noise", setting["two settings"], "the same", setting["prior"]),
        ("1,000 targets, 1,000 latent values, 4,000 draws", many["sweep"], product, many["matrix product"]),
        ("100 rows appended to a million", rows["a million rows"], "to a thousand", rows["a thousand rows"]),
    ]
    return [
        {
            "job": job,
            "time": _seconds(ours),
            "limit": f"{limit}, {_seconds(least)}",
            "ratio": _number(ours / least),
        }
        for job, ours, limit, least in jobs
    ]


def _plain(first, keys):
    return lambda found: [
        {first: name, **{key: _number(timing[key]) for key in keys}} for name, timing in found.items()
    ]


# By the start of their timings' names.
ROWS = {
    "sweep": _sweeps,
    "other": _others,
    "limit": _limits,
    "compiling": _plain("call", ["seconds", "compilations", "their seconds"]),
    "scale": _plain("size", ["seconds", "peak GB"]),
}
