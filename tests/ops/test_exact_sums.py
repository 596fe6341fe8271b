"""The sums to which all programs of a Triton kernel add, against exact arithmetic."""

import math

import numpy as np
import pytest

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
exact_sums = pytest.importorskip("jaxembed.triton.exact_sums")
launch = pytest.importorskip("jaxembed.triton.launch").launch


@triton.jit
def add_rows(terms, sums):
    index = tl.arange(0, 8)
    exact_sums.add_exactly(sums, index, tl.load(terms + tl.program_id(0) * 8 + index), 8)


@pytest.mark.parametrize("implementation", ["triton"], indirect=True)
def test_no_term_is_lost_to_rounding(implementation):
    rng = np.random.default_rng(0)
    terms = (rng.normal(size=(300, 8)) * [1e-30, 1e30, 1, 1, 1, 1, 0, 1]).astype("f")
    terms[:2, 2], terms[:, 3], terms[5, 4], terms[:2, 5] = (3e38, -3e38), -255.9, np.nan, (np.inf, -np.inf)
    terms[:, 7] *= 10.0 ** rng.integers(-20, 20, 300)
    (sums,) = launch(add_rows, 300, reads={"terms": terms}, writes={"sums": exact_sums.zeros(8)}, warps=1)
    expected = [math.fsum(x) if np.isfinite(x).all() else np.nan for x in terms.T]
    np.testing.assert_allclose(exact_sums.rounded(sums), expected, 1e-6)
