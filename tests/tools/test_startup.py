"""The benchmark of the wait for the first step."""

import pytest
from helpers import run_python


@pytest.mark.slow
def test_the_startup_benchmark_times_a_first_and_a_second_process():
    printed = " ".join(run_python("-m", "benchmarks.startup", "--tiny", "--cases", "rates").stdout.split())
    assert "| Wait, s |" in printed and "| rates | first |" in printed and "| rates | second |" in printed
