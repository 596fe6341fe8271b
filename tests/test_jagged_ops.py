"""Values and gradients of the jagged ops, against NumPy."""

import pytest
from jagged_cases import CASES, Sizes, check


@pytest.mark.parametrize("name", CASES)
def test_matches_the_oracle(implementation, name):
    check(CASES[name], implementation, Sizes())
