"""Checkpoints on Orbax. Each step's folder holds a JSON manifest, a flat dict of arrays, and any shards."""

import contextlib
import functools
import itertools
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxembed.checkpoint import matching, offloaded, shards
from jaxembed.checkpoint.entries import Entry, describe, entries_of, features_of, is_key, keys_of
from jaxembed.offload.cache import TableCache
from jaxembed.packing import check_not_donated, whole_number
from jaxembed.tables.sharding.shards import to_host
from jaxembed.tables.specs import names_of

type Directory = str | os.PathLike[str]
type Caches = TableCache | Sequence[TableCache] | None

FORMAT, SHARDED_FORMAT = 1, 2
_MANIFEST = "jaxembed"


def save(
    directory: Directory, step: int, tree: Any, *, keep: int | None = None, cache: Caches = None
) -> None:
    """Saves a pytree, with tables and their optimizer state stored by table name.

    It returns once the checkpoint is whole. If it is interrupted, earlier checkpoints stay as they were.
    The host needs memory for about three copies of the tree; the device needs none. Sharded and offloaded
    tables pass through in chunks instead. With several processes, all call this, and each writes its part.

    Args:
      directory: holds a folder for each step, and is created if need be.
      step: must be later than any saved there.
      tree: arrays, numbers and random keys, such as `{"params": params, "state": state}`, a `TrainState`,
        or an NNX `(model, optimizer)`.
      keep: how many checkpoints to keep, deleting the oldest after this one is whole. By default, all.
      cache: the `TableCache` of any offloaded tables, or a list. It is flushed, and they are saved whole.
    """
    step, keep = whole_number("step", step, 0), None if keep is None else whole_number("keep", keep, 1)
    entries, leaves = entries_of("tree", tree), jax.tree.leaves(tree)
    if not entries or any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        raise ValueError(f"`tree` must hold arrays with values, but got {tree!r:.120}.")
    check_not_donated("tree", leaves)
    path, claims = _path(directory), offloaded.claim("tree", entries, cache)
    if claims and jax.process_count() > 1:
        raise ValueError("`cache` belongs to one process, but there are several; shard the tables instead.")
    # Orbax would take these for a pattern or a separator, and write a checkpoint that does not open.
    if odd := sorted(set(str(path)) & set("[]*?\\") - {os.sep}):
        raise ValueError(f"`directory` is {path}, but Orbax cannot save under a path with {odd}; rename it.")
    steps = _steps(path)
    if foreign := [at for at in steps if not _is_ours(path, at)]:
        raise ValueError(
            f"{path} holds step_{foreign[0]}, which is no jaxembed checkpoint; move it, or save elsewhere."
        )
    if steps and step <= steps[-1]:
        raise ValueError(
            f"`step` is {step}, but {path} already has step {steps[-1]}; save a later step, or elsewhere."
        )

    for each in claims:
        each.flush(tree)
    sharded, whole = [x for x in entries if x.sharded], [x for x in entries if not (x.sharded or x.cached)]
    on_host = {
        at: to_host(jax.random.key_data(leaves[at]) if is_key(leaves[at]) else leaves[at])
        for at in dict.fromkeys(x.leaf for x in whole)
    }
    arrays = {x.key: on_host[x.leaf] if x.rows is None else on_host[x.leaf][x.rows] for x in whole}
    notes = {key: {"crc32": _checksum(x)} for key, x in arrays.items()}
    manifest = {
        "format": FORMAT,
        "arrays": {x.key: describe(x, leaves[x.leaf]) | notes.get(x.key, {"sharded": True}) for x in entries},
        "features": features_of(tree),
        "keys": keys_of(tree),
    } | ({"format": SHARDED_FORMAT, "processes": jax.process_count()} if sharded or claims else {})
    items: dict[str, Any] = {_MANIFEST: ocp.args.JsonSave(manifest)}
    if filled := {key: array for key, array in arrays.items() if array.size}:  # Orbax refuses empty ones
        items["arrays"] = ocp.args.PyTreeSave(
            filled,
            dict.fromkeys(filled, ocp.SaveArgs(chunk_byte_size=shards.CHUNK)),  # compressed in parallel
        )
    if sharded or claims:
        items["shards"] = shards.Save(
            lambda: itertools.chain(shards.own_chunks(sharded, leaves), offloaded.chunks(claims))
        )
    options = ocp.CheckpointManagerOptions(
        step_prefix="step", max_to_keep=keep, cleanup_tmp_directories=True, enable_async_checkpointing=False
    )
    with ocp.CheckpointManager(path, options=options) as manager:
        manager.save(step, args=ocp.args.Composite(**items), force=True)


def restore(
    directory: Directory,
    target: Any,
    *,
    step: int | None = None,
    skip_tables: Iterable[str] = (),
    skip_state: Iterable[str] = (),
    skip_paths: Iterable[str] = (),
    cache: Caches = None,
) -> Any:
    """Returns `target` with the saved values. Tables are matched by name, in whatever order they now are.

    A wrong shape or dtype is an error naming the array, and so is a table that only one side has. How
    tables were sharded or offloaded does not matter: they come back as those of `target` are.

    Args:
      directory: as given to `save`.
      target: a tree like the saved one, or the same with parts left out. To avoid holding two sets of
        tables on the device, make it with `jax.eval_shape`.
      step: by default, the latest.
      skip_tables: tables that were added, which keep the values of `target`, or removed.
      skip_state: tables whose rule has changed. Their optimizer state stays that of `target`.
      skip_paths: parts of the tree that keep the values of `target`. "head" skips "params/head/kernel" and
        its optimizer state, as is needed when a new table widens a layer's input.
      cache: as in `save`. Its store takes the rows, and it starts empty.
    """
    skipped = matching.Skipped(
        names_of("skip_tables", skip_tables),
        names_of("skip_state", skip_state),
        names_of("skip_paths", skip_paths),
    )
    path, entries = _path(directory), entries_of("target", target)
    if not entries:
        raise ValueError(
            f"`target` must be a tree like the saved one, but got {target!r:.120}, which holds no arrays. "
            "Build one as at the start of training, or its shapes with jax.eval_shape."
        )
    claims, steps = offloaded.claim("target", entries, cache), _our_steps(path)
    if not steps:
        raise FileNotFoundError(
            f"{path} has no jaxembed checkpoint; pass the directory that `save` was given."
        )
    step = steps[-1] if step is None else whole_number("step", step, 0)
    if step not in steps:
        raise FileNotFoundError(f"`step` is {step}, but the latest steps in {path} are {steps[-12:]}.")

    folder = path / f"step_{step}"
    with _explaining_damage(path, step, steps), ocp.Checkpointer(ocp.JsonCheckpointHandler()) as reader:
        manifest = dict(reader.restore(folder / _MANIFEST))
    if manifest.get("format") not in (FORMAT, SHARDED_FORMAT):
        raise ValueError(
            f"Step {step} in {path} has format {manifest.get('format')!r}, and this jaxembed reads {FORMAT} "
            f"and {SHARDED_FORMAT}; upgrade jaxembed."
        )
    matching.check(manifest, target, entries, skipped)
    explaining = functools.partial(_explaining_damage, path, step, steps)
    with explaining():
        stored, wanted = manifest["arrays"], [x for x in entries if x not in skipped]
        arrays = _read(folder / "arrays", stored, [x for x in wanted if "sharded" not in stored[x.key]])
        arrays |= shards.find(
            folder / "shards", manifest, [x for x in wanted if x.key not in arrays], explaining
        )
    rows = {x.key: arrays.pop(x.key) for x in entries if x.cached and x.key in arrays}
    restored = matching.assemble(target, entries, arrays)
    offloaded.restore(claims, target, rows)  # last, as it alone changes what the caller has
    return restored


def latest_step(directory: Directory) -> int | None:
    """The last step whose save finished, or None if there is none."""
    return max(_our_steps(_path(directory)), default=None)


def _read(folder: epath.Path, stored: dict[str, Any], entries: list[Entry]) -> dict[str, np.ndarray]:
    shapes = {entry.key: stored[entry.key]["shape"] for entry in entries}
    arrays = {key: np.zeros(shape) for key, shape in shapes.items() if not math.prod(shape)}
    if wanted := {key: ocp.RestoreArgs(np.ndarray) for key in shapes if key not in arrays}:
        with ocp.PyTreeCheckpointer() as reader:
            how = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), wanted, partial_restore=True)
            arrays |= reader.restore(folder, how)
    for entry in entries:
        if _checksum(arrays[entry.key]) != stored[entry.key]["crc32"]:
            raise ValueError(f"the checksum of {entry} is wrong")
    return arrays


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(shards.as_bytes(array))


@contextlib.contextmanager
def _explaining_damage(path: epath.Path, step: int, steps: list[int]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them
        others = [at for at in steps if at != step][-12:]
        cure = f", or pass `step`, one of {others}" if others else ""
        raise ValueError(
            f"Step {step} in {path} is damaged or incomplete ({error!s:.200}). Copy it again{cure}."
        ) from error


def _path(directory: Directory) -> epath.Path:
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"`directory` must be the path of a folder, but got {directory!r:.80}.")
    text = os.fspath(directory)
    path = epath.Path(text if "://" in text else os.path.abspath(os.path.expanduser(text)))
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"`directory` is the file {path}; for safetensors, use load_safetensors.")
    return path


def _steps(path: epath.Path) -> list[int]:
    if not path.exists():
        return []
    return sorted(found.step for found in ocp.step.standard_name_format(step_prefix="step").find_all(path))


def _our_steps(path: epath.Path) -> list[int]:
    return [step for step in _steps(path) if _is_ours(path, step)]


def _is_ours(path: epath.Path, step: int) -> bool:
    return (path / f"step_{step}" / _MANIFEST).exists()
