"""Measures the parts of a sequence recommender. Each checks its results before it is timed."""

import argparse
import importlib

from jaxembed.data.display import text

PARTS = {
    "attention": "HSTU's attention, forward and backward, with and without its biases",
    "training": "a training step of the HSTU model on long-tailed lengths, against its padded twin",
    "retrieval": "top_k, against a chunked matmul with torch.topk if PyTorch is installed",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sequences", description=__doc__)
    parser.add_argument("part", choices=PARTS, help="; ".join(f"{x}: {y}" for x, y in PARTS.items()))
    parser.add_argument("--tiny", action="store_true", help="small shapes, to try the command on a CPU")
    args = parser.parse_args()
    print(
        text.table(importlib.import_module(f"benchmarks.sequences.{args.part}").measure(args.tiny), "github")
    )


if __name__ == "__main__":
    main()
