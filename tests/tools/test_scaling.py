"""XLA's work in a step follows the ids, however many dims or rules the tables have."""

import collections

import jax
import pytest

from benchmarks import scaling
from jaxembed.ops import pooling, update_rows
from jaxembed.tools.bench import timing

TABLES, BATCH = 4, 64


@pytest.mark.parametrize("kind", scaling.KINDS)
def test_a_step_reads_each_ids_row_and_gradient_about_once(monkeypatch, kind):
    counts = collections.Counter()

    def count(module, name, argument):
        """Adds up the lengths of an argument over all calls, as the compiled step runs."""
        function = getattr(module, name)

        def counted(*arguments):
            length = len(arguments[argument])
            jax.debug.callback(lambda: counts.update({name: length}))
            return function(*arguments)

        monkeypatch.setattr(module, name, counted)

    count(pooling, "read_rows", 2)
    count(update_rows, "read_outputs", 1)
    monkeypatch.setattr(timing, "measure_jax", lambda *_: {"wall_ms": 0})  # so that only one step runs
    scaling.time_step(kind, scaling.dims_of(kind, TABLES, TABLES), BATCH, "xla")
    ids = TABLES * BATCH * scaling.BAG_SIZE
    assert len(counts) == 2 and all(ids <= x <= 2 * ids for x in counts.values()), counts
