"""Synchronizes the processes of a multi-host job while they save."""

import itertools
import json
from collections.abc import Callable
from typing import Any

import jax
import orbax.checkpoint as ocp

_TIMEOUT_MS = 24 * 3600 * 1000  # milliseconds; JAX ends the job long before, if a process has died
_KINDS = {x.__name__: x for x in (ValueError, TypeError, MemoryError, OSError)}
_rounds = itertools.count()


def together(work: Callable[[], Any]) -> list[Any]:
    """Runs `work` on every process, and returns all their results, which must fit in JSON.

    If `work` fails on one process, all of them raise, so none is left waiting. This runs no device
    collective, so it is safe to call on a thread during training.
    """
    if jax.process_count() == 1:
        return [work()]
    client, key = ocp.multihost.get_jax_distributed_client(), f"jaxembed/save/{next(_rounds)}"
    failure = None
    try:
        message = {"result": work()}
    except Exception as error:
        kind = next((name for name, x in _KINDS.items() if isinstance(error, x)), None)
        failure, message = error, {"kind": kind, "error": str(error)}
    client.key_value_set(f"{key}/{jax.process_index()}", json.dumps(message))
    messages = [
        json.loads(client.blocking_key_value_get(f"{key}/{at}", _TIMEOUT_MS))
        for at in range(jax.process_count())
    ]
    if failure is not None:
        raise failure
    for at, x in enumerate(messages):
        if "error" in x:
            raise _KINDS.get(x["kind"], RuntimeError)(f"Process {at} could not save: {x['error']}")
    return [x["result"] for x in messages]


def on_first(work: Callable[[], Any]) -> Any:
    """Runs `work` on process 0 only. As in `together`, every process gets its result or raises."""
    return together(lambda: work() if jax.process_index() == 0 else None)[0]
