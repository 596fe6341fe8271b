"""FBGEMM's training and inference modules on a CPU, with default settings, for `with_fbgemm.py` to call.

It runs in FBGEMM's own environment, which may have Python 3.11 and no JAX, so it imports nothing of ours.
"""

import contextlib
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection

import fbgemm_gpu
import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType


class FbgemmTables:
    def versions(self) -> dict[str, str]:
        return {"fbgemm-gpu-cpu": str(fbgemm_gpu.__version__), "torch": str(torch.__version__)}

    def create(
        self,
        table_rows: Sequence[int],
        periods: Sequence[np.ndarray],
        dtype: str,
        lr: float,
        eps: float,
        batches: Sequence[tuple[np.ndarray, np.ndarray]],
        cotangent: np.ndarray,
    ) -> None:
        """Creates the tables, and fills each by repeating the rows of its entry in `periods`."""
        where = training.EmbeddingLocation.HOST, training.ComputeDevice.CPU
        self.module = training.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, period.shape[1], *where) for rows, period in zip(table_rows, periods, strict=True)],
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            weights_precision=SparseType.FP32 if dtype == "float32" else SparseType.FP16,
            learning_rate=lr,
            eps=eps,
        )
        for table, period in zip(self.module.split_embedding_weights(), periods, strict=True):
            table[:] = torch.from_numpy(period)[torch.arange(len(table)) % len(period)]
        # The module would otherwise convert ids and offsets to int64 on every call.
        self.batches = [[torch.from_numpy(array).long() for array in batch] for batch in batches]
        self.cotangent = torch.from_numpy(cotangent).clone()

    def create_served(
        self,
        table_rows: Sequence[int],
        periods: Sequence[np.ndarray],
        format: str,
        scale_and_bias: tuple[float, float],
        batches: Sequence[tuple[np.ndarray, np.ndarray]],
    ) -> np.ndarray:
        """Creates quantized tables, whose codes repeat `periods`, and returns the first batch's output."""
        kind = SparseType[format.upper()], inference.EmbeddingLocation.HOST
        self.module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
            [("", rows, period.shape[1], *kind) for rows, period in zip(table_rows, periods, strict=True)],
            output_dtype=SparseType.FP16,
            device="cpu",
        )
        self.module.initialize_weights()
        for (table, headers), codes in zip(self.module.split_embedding_weights(), periods, strict=True):
            packed = torch.from_numpy(codes if format == "int8" else codes[:, ::2] | codes[:, 1::2] << 4)
            table[:, : packed.shape[1]] = packed[torch.arange(len(table)) % len(packed)]
            headers[:] = torch.tensor(scale_and_bias, dtype=torch.float16).view(torch.uint8)
        self.batches = [[torch.from_numpy(array).int() for array in batch] for batch in batches]
        return self.module(*self.batches[0]).numpy()

    def first_step(self) -> np.ndarray:
        return self._step(0).detach().numpy()

    def read(self, table: int, rows: np.ndarray) -> np.ndarray:
        return self.module.split_embedding_weights()[table][torch.from_numpy(rows)].float().numpy()

    def step(self, number: int) -> None:
        self._step(number)

    @torch.no_grad()
    def lookup(self, number: int) -> None:
        self.module(*self.batches[number % len(self.batches)])

    def _step(self, number: int) -> torch.Tensor:
        output = self.module(*self.batches[number % len(self.batches)])
        output.backward(self.cotangent.view_as(output))
        return output


def main() -> None:
    descriptor, threads = map(int, sys.argv[1:])
    torch.set_num_threads(threads)
    connection, tables = Connection(descriptor), FbgemmTables()
    with contextlib.suppress(EOFError):
        while True:
            method, *arguments = connection.recv()
            connection.send(getattr(tables, method)(*arguments))


if __name__ == "__main__":
    main()
