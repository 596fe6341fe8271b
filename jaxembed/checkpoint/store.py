"""Saving and restoring. A step's folder holds a JSON manifest, small arrays, and large ones in chunks."""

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
from etils import epath

from jaxembed.checkpoint import background as threads
from jaxembed.checkpoint import (
    folders,
    managed,
    manifests,
    matching,
    offloaded,
    processes,
    shards,
    small,
    streaming,
)
from jaxembed.checkpoint.entries import Entry, entries_of, key_maps_of, shape_of
from jaxembed.checkpoint.folders import PathLike
from jaxembed.data.validation import check_not_donated, names_of, whole_number
from jaxembed.offload.cache import TableCache
from jaxembed.tables.managed import on_host

type Caches = TableCache | Sequence[TableCache] | None


def save(
    directory: PathLike,
    step: int,
    tree: Any,
    *,
    keep: int | None = None,
    cache: Caches = None,
    background: bool = False,
) -> None:
    """Saves a pytree, with tables and their optimizer state stored by table name.

    It returns once the checkpoint is complete and on disk. If it is interrupted, earlier checkpoints stay as
    they were. Large arrays pass through the host in chunks, so little memory is needed. With several
    processes, all call this, and each writes its part.

    Args:
      directory: holds a folder for each step, and is created if need be.
      step: must be later than any saved there.
      tree: arrays, numbers and random keys, such as `{"params": params, "state": state}`, a `TrainState`,
        or an NNX `(model, optimizer)`.
      keep: how many checkpoints to keep, deleting the oldest once this one is complete. By default, all.
      cache: the `TableCache` of any offloaded tables, or a list. It is flushed, and whole tables are saved.
      background: whether to copy `tree` to the host, return, and write on a thread. Training may then donate
        `tree`. Raises `MemoryError` if the host has no room for the copy. See `wait`.
    """
    step, keep = whole_number("step", step, 0), None if keep is None else whole_number("keep", keep, 1)
    entries, leaves = [x for x in entries_of("tree", tree) if x.is_saved], jax.tree.leaves(tree)
    if not entries or any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        raise ValueError(f"`tree` must hold arrays with values, but got {tree!r:.120}.")
    check_not_donated("tree", leaves)
    path, claims = folders.path_of(directory), offloaded.claim("tree", entries, cache)
    if claims and jax.process_count() > 1:
        raise ValueError("`cache` belongs to one process, but there are several; shard the tables instead.")
    # Orbax would read these characters as a glob or a separator, and write a checkpoint that does not open.
    if odd := sorted(set(str(path)) & set("[]*?\\") - {os.sep}):
        raise ValueError(f"`directory` is {path}, but Orbax cannot save under a path with {odd}; rename it.")
    threads.wait()
    for each in claims:
        leaves = jax.tree.leaves(tree := each.flush(tree))

    # Orbax starts threads, which Python may forbid during exit, so Orbax never runs in the background.
    arrays = small.choose(entries, leaves, fewest=background)
    checksums = {key: small.checksum(array) for key, array in arrays.items()}
    manifest = manifests.of(tree, entries, checksums)
    large = [x for x in entries if x.key not in arrays and not x.cached]
    _check_copies_agree(entries, leaves, checksums)
    chunks: Iterable[shards.Chunk] = itertools.chain(
        shards.own_chunks(large, leaves), offloaded.chunks(claims)
    )
    with contextlib.ExitStack() as draft:
        data = epath.Path(
            processes.on_first(lambda: os.fspath(draft.enter_context(folders.drafting(path, step))))
        )
        if background:
            stores = (
                math.prod(shape_of(x, leaves[x.leaf])) * leaves[x.leaf].itemsize for x in entries if x.cached
            )
            chunks = _copied(chunks, shards.own_bytes(large, leaves) + sum(stores))
        processes.on_first(lambda: small.write(data / "arrays", arrays))
        finish = functools.partial(_finish, draft.pop_all(), path, step, keep, data, manifest, chunks)
    if background:
        threads.start(f"step {step} in {path}", finish)
    else:
        finish()
    _warn_of_refusals(tree)  # last, so that the checkpoint is saved even where warnings are errors


def _warn_of_refusals(tree: Any) -> None:
    for found in key_maps_of(tree):
        on_host.warn_of_refusals(found.layout, found.of(jax.tree.leaves(tree)))


def _check_copies_agree(entries: list[Entry], leaves: list[Any], checksums: dict[str, int]) -> None:
    """Raises if processes differ in a leaf that each has its own copy of, since only process 0 saves it."""

    def checksum(entry: Entry) -> int:
        if entry.key in checksums:
            return checksums[entry.key]
        leaf, total = leaves[entry.leaf], 0
        for rows in streaming.windows(leaf, 0, len(leaf)):
            total = zlib.crc32(streaming.as_bytes(streaming.fetch(leaf, rows)), total)
        return total

    if jax.process_count() > 1:
        # A large leaf is checksummed whole, so one of its entries is enough.
        local = (x for x in entries if not shards.is_global(leaves[x.leaf]))
        own = {x.key if x.key in checksums else x.leaf: x for x in local}.values()
        first, *others = processes.together(lambda: {str(x): checksum(x) for x in own})
        for at, theirs in enumerate(others, 1):
            if odd := sorted(name for name, _ in first.items() ^ theirs.items()):
                raise ValueError(
                    f"`tree` differs between processes 0 and {at} in {odd[0]}, but a checkpoint holds one "
                    "copy. Gather it with jax.experimental.multihost_utils.process_allgather, or leave it "
                    "out."
                )


def _copied(chunks: Iterable[shards.Chunk], size: int) -> list[shards.Chunk]:
    copies: list[shards.Chunk] = []
    processes.together(lambda: threads.check_room(size))
    processes.together(
        lambda: copies.extend((key, bounds, np.array(values)) for key, bounds, values in chunks)
    )
    return copies


def _finish(
    draft: contextlib.ExitStack,
    path: epath.Path,
    step: int,
    keep: int | None,
    data: epath.Path,
    manifest: dict[str, Any],
    chunks: Iterable[shards.Chunk],
) -> None:
    def commit(lists: list[int]) -> None:
        for process in range(len(lists)):
            if not (data / "shards" / f"{process}.json").exists():
                raise OSError(
                    f"What process {process} wrote for step {step} is not in {path}. Save to a folder that "
                    "all processes share, and that no other job saves to."
                )
        folders.commit(path, step, data, manifests.encode(manifest | {"data": data.name, "lists": lists}))

    with draft:
        lists = processes.together(lambda: shards.write(data / "shards", chunks))
        processes.on_first(lambda: commit(lists))
    processes.on_first(lambda: folders.prune(path, step, keep))


def restore(
    directory: PathLike,
    target: Any,
    *,
    step: int | None = None,
    skip_tables: Iterable[str] = (),
    skip_state: Iterable[str] = (),
    skip_paths: Iterable[str] = (),
    resize_tables: Iterable[str] = (),
    allow_changed_features: bool = False,
    cache: Caches = None,
) -> Any:
    """Returns `target` with the saved values. Tables are matched by name, in whatever order they now are.

    A wrong shape or dtype is an error naming the array, and so is a table that only one side has. How
    tables were sharded or offloaded when saved does not matter: they are restored as `target` has them.

    Args:
      directory: as given to `save`.
      target: a tree like the saved one, or the same with parts left out. To avoid holding two sets of
        tables on the device, make it with `jax.eval_shape`.
      step: by default, the latest.
      skip_tables: tables that were added or removed since the save. Added ones keep their values in `target`.
      skip_state: tables whose rule has changed. They keep the optimizer state that `target` has.
      skip_paths: parts of the tree that keep the values of `target`. "head" skips "params/head/kernel" and
        its optimizer state, as is needed when a new table widens a layer's input.
      resize_tables: tables that may have another number of rows in `target`. The rows that both have are
        restored with their optimizer state, and added rows keep the values and state of `target`. Do not
        resize a table whose ids come from `hash_ids`: another number of rows moves every id. In a managed
        table, each key moves with its row and state; if they do not all fit, the worst go, with a warning.
      allow_changed_features: whether to restore layers although features have moved, or have another table,
        key or pooling. Skip the layers that read the pooled output, or they get other columns than they had.
      cache: as in `save`. The rows are restored into its store, and its slots are emptied.
    """
    skipped = matching.Skipped(
        names_of("skip_tables", skip_tables),
        names_of("skip_state", skip_state),
        names_of("skip_paths", skip_paths),
    )
    resized = names_of("resize_tables", resize_tables)
    if {type(x) for x in jax.tree.leaves(target)} == {jax.core.ShapedArray}:  # an export's `in_avals`
        target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), target)
    path, entries = folders.path_of(directory), entries_of("target", target)
    if not entries:
        raise ValueError(
            f"`target` must be a tree like the saved one, but got {target!r:.120}, which holds no arrays. "
            "Build one as at the start of training, or its shapes with jax.eval_shape."
        )
    threads.wait()
    claims, steps = offloaded.claim("target", entries, cache), folders.finished_steps(path)
    if not steps:
        raise FileNotFoundError(
            f"{path} has no jaxembed checkpoint; pass the directory that `save` was given."
        )
    step = steps[-1] if step is None else whole_number("step", step, 0)
    if step not in steps:
        raise FileNotFoundError(f"`step` is {step}, but the latest steps in {path} are {steps[-12:]}.")

    folder, explaining = path / f"step_{step}", functools.partial(_explaining_damage, path, step, steps)
    with explaining():
        manifest = manifests.decode((folder / folders.MANIFEST).read_bytes())
    if manifest["format"] not in manifests.FORMATS:
        raise ValueError(
            f"Step {step} in {path} has format {manifest['format']}, and this jaxembed reads "
            f"{manifests.FORMATS}; upgrade jaxembed."
        )
    matching.check(manifest, target, entries, skipped, resized)
    stored, wanted = manifest["arrays"], [x for x in entries if x not in skipped]
    if not allow_changed_features:
        matching.check_features(manifest, target, wanted)
    leaves, opener = jax.tree.leaves(target), functools.partial(_open_arrays, folder, manifest, explaining)
    with explaining():
        arrays = opener([x for x in wanted if not x.is_in_key_map], leaves)
    arrays |= managed.fit(stored, wanted, leaves, arrays, opener, explaining)
    rows = {x.key: arrays.pop(x.key) for x in entries if x.cached and x.key in arrays}
    restored = matching.assemble(target, entries, arrays)
    offloaded.restore(claims, target, rows, restored)  # last, since only this modifies the caller's state
    return restored


def _open_arrays(
    folder: epath.Path,
    manifest: dict[str, Any],
    explaining: shards.Explaining,
    entries: Sequence[Entry],
    leaves: Sequence[Any],
) -> dict[str, Any]:
    """Returns the saved value of each entry, by key. Large ones are read only as they are indexed."""
    data, stored = folder / manifest.get("data", ""), manifest["arrays"]
    large = [x for x in entries if "sharded" in stored[x.key]]
    arrays: dict[str, Any] = shards.find(data / "shards", manifest, large, leaves, explaining)
    return arrays | small.read(data / "arrays", stored, [x for x in entries if x.key not in arrays])


def latest_step(directory: PathLike) -> int | None:
    """The last step whose save finished, or None if there is none."""
    threads.wait()
    return max(folders.finished_steps(folders.path_of(directory)), default=None)


@contextlib.contextmanager
def _explaining_damage(path: epath.Path, step: int, steps: list[int]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them
        others = [at for at in steps if at != step][-12:]
        hint = f", or pass `step`, one of {others}" if others else ""
        raise ValueError(
            f"Step {step} in {path} is damaged or incomplete ({type(error).__name__}: {error!s:.200}). "
            f"Copy it again{hint}."
        ) from error
