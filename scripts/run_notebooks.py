"""Runs the notebooks that are named, or all of them, and stores their outputs."""

import os
import pathlib
import sys
import tempfile
from collections.abc import Mapping

import nbclient
import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

FOLDER = pathlib.Path(__file__).resolve().parent.parent / "notebooks"


def run(path: pathlib.Path, environment: Mapping[str, str] = os.environ) -> nbformat.NotebookNode:
    """The notebook with fresh outputs, from this Python and an empty folder. A cell that fails raises."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        manager = AsyncKernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # a user's "python3" may be another Python
            transport="ipc",  # so that notebooks running side by side do not race for ports
            ip=os.path.join(folder, "kernel"),
        )
        client = nbclient.NotebookClient(
            notebook, manager, timeout=600, record_timing=False, coalesce_streams=True
        )
        environment = {**environment, "IPYTHONDIR": os.path.join(folder, "ipython")}
        client.execute(cwd=folder, env=environment, cleanup_kc=True)
    notebook.metadata = {key: notebook.metadata[key] for key in ("kernelspec", "language_info")}
    return notebook


if __name__ == "__main__":
    for path in [pathlib.Path(x) for x in sys.argv[1:]] or sorted(FOLDER.glob("*.ipynb")):
        print(f"Running {path.name}", flush=True)
        nbformat.write(run(path), path)
