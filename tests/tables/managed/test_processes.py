"""Managed tables on a mesh that spans processes."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import free_address, run_python

PROGRAM = """
import json, sys, jax
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
import optax, jaxembed as je

specs = [je.TableSpec("t", 300, 1, ids=je.Managed())]
plan = je.plan_sharding(specs, jax.sharding.Mesh(jax.devices(), ("data",)), placement="row")
tables = je.Tables.create(specs, jax.random.key(0), init=jax.nn.initializers.zeros, sharding=plan)
tx = je.fused(optax.sgd(1.0))

@jax.jit
def step(tables, ids):
    _, grads = je.value_and_grad(lambda x: -je.lookup(x, ids).sum())(tables)
    return optax.apply_updates(tables, tx.update(grads, tx.init(tables), tables)[0])

state = je.fused(je.optim.rowwise_adagrad(1.0)).init(tables)
state = je.optim.set_state_by_table(state, {"t": {"sum_of_mean_squares": list(range(300))}})
assert je.optim.state_by_table(state)["t"]["sum_of_mean_squares"].tolist() == list(range(300))

ids = plan.split(je.Packer(specs)({"t": [[2**40, rank]]}), 4)
tables = step(tables.assign("t", [1], [[10.0]]), ids)
keys, rows = tables.to_arrays()["t"]
print(json.dumps([keys.tolist(), rows.ravel().tolist(), tables.key_counts()["t"]]))
"""


@pytest.mark.slow
def test_two_processes_share_their_keys():
    address = free_address()

    def run(rank):
        printed = run_python(
            "-c", PROGRAM, address, rank, JAX_PLATFORMS="cpu", GLOO_SOCKET_IFNAME="lo"
        ).stdout
        return json.loads(printed.splitlines()[-1])

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run, range(2))) == [[[0, 1, 2**40], [1, 11, 2], [300, 3, 1, 3, 3, 0, 0]]] * 2
