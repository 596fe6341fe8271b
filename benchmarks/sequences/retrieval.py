"""Times an exact top 100 for 1,024 queries over 10 million rows of dim 64, with float32 products."""

import functools
import importlib.util
import os
from typing import Any

import jax
import numpy as np

import jaxembed as je
from jaxembed.tools.bench.timing import measure_jax, measure_on_host

CHUNKS = 2**14, 2**16, 2**18  # rows that PyTorch scores at a time


def with_torch(rows: np.ndarray, queries: np.ndarray, k: int, chunk: int) -> Any:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    table, asked = (torch.tensor(x, device=device) for x in (rows, queries))

    def search(_: int) -> np.ndarray:
        found = [(asked @ part.T).topk(min(k, len(part)), sorted=False) for part in table.split(chunk)]
        ids = torch.hstack([x.indices + at * chunk for at, x in enumerate(found)])
        return ids.gather(1, torch.hstack([x.values for x in found]).topk(k).indices).cpu().numpy()

    return search


def check(ids: Any, rows: np.ndarray, queries: np.ndarray) -> None:
    """Compares the scores of the first queries' ids with the best that NumPy finds."""
    ids, scores = np.asarray(ids)[:4], queries[:4] @ rows.T
    best = -np.sort(np.partition(-scores, ids.shape[1])[:, : ids.shape[1]])
    np.testing.assert_allclose(np.take_along_axis(scores, ids, 1), best, 1e-5)


def measure(tiny: bool) -> list[dict[str, str]]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs the GPU too
    count, batch, k = (500, 8, 10) if tiny else (10**7, 1024, 100)
    tables = je.Tables.from_arrays({"item": jax.random.normal(jax.random.key(0), (count, 64))})
    queries, found = np.random.default_rng(0).standard_normal((batch, 64), np.float32), []
    for name, searched in {"int8": tables.quantize("int8"), "float32": tables}.items():
        rows = np.asarray(je.lookup_sequence(searched, np.arange(count)[None], output_dtype="float32"))[0]
        search = (
            jax.jit(functools.partial(je.top_k, table="item", k=k)).lower(searched, queries=queries).compile()
        )
        call = functools.partial(search, searched, queries=jax.device_put(queries))
        check(call()[1], rows, queries)
        scratch, timing = search.memory_analysis().temp_size_in_bytes, measure_jax(lambda _, x=call: x(), 3)
        found.append((f"top_k, {name}", timing, f"{scratch / 2**20:.0f}"))
    for chunk in CHUNKS if importlib.util.find_spec("torch") else ():
        call = with_torch(rows, queries, k, chunk)
        check(call(0), rows, queries)
        found.append((f"PyTorch, {chunk:,} rows at a time", measure_on_host(call, 3), ""))
    return [{"Search": x, "Wall, ms": f"{y['wall_ms']:.1f}", "Scratch, MiB": z} for x, y, z in found]
