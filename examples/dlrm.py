"""Trains MLPerf's DLRM-DCNv2 on click logs that it streams from Parquet or from Criteo's TSV.

Without a path it writes a small Parquet file of made-up clicks, and trains on that. A Parquet file needs a
column of labels and some of dense features. Every other column holds ids or lists of them, which are hashed
into a table of their own. The first samples are held out, and give the AUC. It needs the `data` extra.

Unlike MLPerf's, the tables all have one size and use row-wise Adagrad, so that they fit on one device.
"""

import argparse
import itertools
import json
import pathlib
import re
import tempfile
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import criteo
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
from flax import nnx
from metrics import auc
from tqdm import tqdm

import jaxembed as je


class Batch(NamedTuple):
    ids: je.KeyedJagged
    dense: np.ndarray
    labels: np.ndarray


class Dlrm(nnx.Module):
    """With a dim of 128, the layers have MLPerf's sizes."""

    def __init__(self, specs: Sequence[je.TableSpec], dense_features: int, rngs: nnx.Rngs) -> None:
        self.dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16

        def linear(sizes: tuple[int, int], use_bias: bool = True) -> nnx.Linear:
            init = nnx.initializers.xavier_normal()
            return nnx.Linear(*sizes, use_bias=use_bias, kernel_init=init, dtype=self.dtype, rngs=rngs)

        dim, width = specs[0].dim, specs[0].dim * (len(specs) + 1)
        self.bags = je.nnx.EmbeddingBags(specs, init=nnx.initializers.normal(0.01), rngs=rngs)
        self.bottom = nnx.List(map(linear, itertools.pairwise([dense_features, 4 * dim, 2 * dim, dim])))
        self.down = nnx.List([linear((width, 4 * dim), use_bias=False) for _ in range(3)])
        self.up = nnx.List([linear((4 * dim, width)) for _ in range(3)])
        self.top = nnx.List(map(linear, itertools.pairwise([width, 8 * dim, 8 * dim, 4 * dim, 2 * dim])))
        self.output = linear((2 * dim, 1))

    def __call__(self, ids: je.KeyedJagged, x: jax.Array) -> jax.Array:
        for layer in self.bottom:
            x = nnx.relu(layer(x))
        x = first = jnp.concatenate([x, self.bags(ids, output_dtype=self.dtype)], axis=1)
        for down, up in zip(self.down, self.up, strict=True):  # the low-rank cross network
            x = first * up(down(x)) + x
        for layer in self.top:
            x = nnx.relu(layer(x))
        return self.output(x)[:, 0].astype(jnp.float32)


def train_step(model: Dlrm, optimizer: nnx.Optimizer, batch: Batch) -> jax.Array:
    def loss_of(model: Dlrm) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(model(batch.ids, batch.dense), batch.labels).mean()

    loss, grads = je.nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


def as_floats(column: pa.ChunkedArray) -> np.ndarray:
    """Converts a column to NumPy, with NaN for each null."""
    return column.cast(pa.float32(), safe=False).to_numpy()


def train(path: pathlib.Path, args: argparse.Namespace) -> dict[str, Any]:
    logs = criteo.open_logs(path)
    index = (logs.schema.pandas_metadata or {}).get("index_columns", [])  # which pandas stores as columns
    names = [name for name in logs.schema.names if name not in index]
    dense = [name for name in names if name != args.label and re.fullmatch(args.dense, name)]
    keys = [name for name in names if name != args.label and name not in dense]
    if args.label not in names or not dense or not keys:
        raise ValueError(f"Among its columns {names}, choose the labels with --label, and some with --dense.")
    print(f"Dense features: {', '.join(dense)}.\nTables of {args.rows:,} x {args.dim}: {', '.join(keys)}.")
    specs = [je.TableSpec(key, args.rows, args.dim) for key in keys]
    pack = je.Packer(specs, hashed=keys)

    def prepare(table: pa.Table) -> Batch:
        counts = np.nan_to_num(np.stack([as_floats(table[name]) for name in dense], axis=1))
        if (odd := ~np.isin(labels := as_floats(table[args.label]), (0, 1))).any():
            raise ValueError(f"The column {args.label!r} holds {labels[odd][0]}, but a label must be 0 or 1.")
        return Batch(pack(table), np.sign(counts) * np.log1p(np.abs(counts)), labels)

    model = Dlrm(specs, len(dense), nnx.Rngs(0))
    tx = je.optimizer(sparse=je.optim.rowwise_adagrad(args.lr), dense=je.optim.adagrad(args.lr))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    # A checkpoint is numbered by the samples that it has seen, which tells where to go on in the data.
    seen = saved = (args.checkpoints and je.checkpoint.latest_step(args.checkpoints)) or 0
    if seen:
        je.nnx.restore(args.checkpoints, (model, optimizer))
        print(f"Resuming after {seen:,} samples.")
    step = nnx.jit_partial(train_step, model, optimizer, donate_argnums=0, graph=False)

    epochs = (criteo.skipping(logs.to_batches(), args.held_out) for _ in range(args.epochs))
    tables = criteo.in_batches(criteo.skipping(itertools.chain.from_iterable(epochs), seen), args.batch_size)
    start, timed_from = time.perf_counter(), seen
    with tqdm(initial=seen, unit=" samples", unit_scale=True) as progress:
        for number, batch in enumerate(je.prefetch(itertools.islice(tables, args.steps), prepare)):
            loss = step(batch)
            seen += len(batch.labels)
            progress.update(len(batch.labels))
            if number % 100 == 0:  # reading the loss waits for the device
                progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
            if number == 0:  # the first step compiles, so it is not timed
                start, timed_from = time.perf_counter(), seen
            if args.checkpoints and (number + 1) % args.save_every == 0:
                je.checkpoint.save(args.checkpoints, saved := seen, (model, optimizer), keep=2)
    jax.block_until_ready(nnx.state(model))
    speed = (seen - timed_from) / (time.perf_counter() - start)
    if not seen:
        raise ValueError(f"It has no samples beyond the {args.held_out:,} held out; lower --held-out.")
    if args.checkpoints and seen > saved:
        je.checkpoint.save(args.checkpoints, seen, (model, optimizer), keep=2)

    held_out, predict = logs.head(args.held_out), nnx.jit(Dlrm.__call__)
    batches = je.prefetch(criteo.in_batches(held_out.to_batches(), args.batch_size), prepare)
    scores = np.concatenate([predict(model, batch.ids, batch.dense) for batch in batches])
    return {"samples": seen, "samples_per_second": speed, "auc": auc(as_floats(held_out[args.label]), scores)}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but got {text}")
    return int(text)


def main() -> None:
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("path", type=pathlib.Path, nargs="?", help="a file, or a folder of them")
    for flag, kind, default, text in [
        ("--label", str, "label", "the column of labels"),
        ("--dense", re.compile, r"I\d+|int_\d+", "a pattern for the names of the dense features"),
        ("--rows", positive, 20_000 if on_cpu else 500_000, "the rows of each table"),
        (
            "--dim",
            positive,
            16 if on_cpu else 128,
            "the dim of the tables, which also sets the layers' widths",
        ),
        ("--batch-size", positive, 512 if on_cpu else 2048, "the samples in a batch"),
        ("--lr", float, 0.005, "the learning rate"),
        ("--epochs", positive, 1, "passes over the data, those of a resumed run included"),
        ("--steps", positive, None, "stop after this many more steps"),
        ("--held-out", positive, 16_384, "samples at the start of the data that are never trained on"),
        ("--checkpoints", pathlib.Path, None, "a folder to save in, and to resume from"),
        ("--save-every", positive, 10_000, "the steps between checkpoints"),
    ]:
        parser.add_argument(flag, type=kind, default=default, help=f"{text} (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="end the output with one line of JSON")
    args = parser.parse_args()
    if args.path and not args.path.exists():
        parser.error(f"{args.path} does not exist")
    with tempfile.TemporaryDirectory() as folder:
        if not (path := args.path):
            criteo.write_made_up(path := pathlib.Path(folder, "clicks.parquet"), 2**18)
        try:
            result = train(path, args)
        except (OSError, TypeError, ValueError, pa.ArrowException) as error:
            parser.exit(2, f"Cannot train on {path}: {error}\n")
    print(
        "{samples:,} samples, at {samples_per_second:,.0f} a second. Held-out AUC {auc:.4f}.".format(**result)
    )
    if args.json:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
