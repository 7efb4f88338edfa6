"""Rules for the linear algebra of a multivariate normal. They call the LAPACK routines that JAX calls."""

from typing import Any

import numpy as np
from scipy import linalg

from bise_ppl._jaxpr.interpreter.elementwise import Function, Rule


def _one_by_one(function: Function, equation: Any) -> Function | None:
    """`function` of single matrices, for stacks of them. The result has the shape of the last input."""
    result = equation.outvars[0].aval

    def stacked(*stacks: Any) -> Any:
        matrices = (stack.reshape(-1, *stack.shape[-2:]) for stack in stacks)
        return np.array(list(map(function, *matrices))).reshape(result.shape)

    return stacked if result.size else None


def _cholesky(equation: Any) -> Function | None:
    potrf = linalg.get_lapack_funcs("potrf", dtype=equation.outvars[0].aval.dtype)

    def factor(matrix: Any) -> Any:
        root, failed = potrf(matrix, lower=True, clean=False)
        return np.full_like(root, np.nan) if failed else root

    return _one_by_one(factor, equation)


def _triangular_solve(
    equation: Any, *, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Function | None:
    trsm = linalg.get_blas_funcs("trsm", dtype=equation.outvars[0].aval.dtype)
    form = {"side": not left_side, "lower": lower, "trans_a": transpose_a, "diag": unit_diagonal}
    return _one_by_one(lambda matrix, right: trsm(1.0, matrix, right, **form), equation)


RULES: dict[str, Rule] = {"cholesky": _cholesky, "triangular_solve": _triangular_solve}
