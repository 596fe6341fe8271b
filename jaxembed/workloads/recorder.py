"""Writes down the workload of a running input pipeline."""

import itertools
import os
import pathlib
import re
import threading
from collections.abc import Callable, Iterable
from typing import Any

from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.specs import FeatureSpec, TableSpec
from jaxembed.data.validation import whole_number
from jaxembed.workloads import batch_file, checks, files
from jaxembed.workloads.batches import check_readable, to_host
from jaxembed.workloads.config import Config
from jaxembed.workloads.fitting import Survey


class Recorder:
    """Every so often, fits a config to the batches that it is shown, and writes it to a file.

    Each recorder makes a folder of its own in `directory`, "run_0" and so on, so that neither a restart nor
    another process overwrites anything. A file appears only once it is whole. Threads may share a recorder.

    Args:
      directory: a local folder, which is made if need be.
      specs: the tables, as for `Tables.create`.
      features: as for `Tables.create`. By default, one for each table.
      interval: the number of batches from one report to the next.
      window: how many consecutive batches a report describes; or `interval`, if that is less. The other
        batches are only counted, without waiting for the device.
      start: the number of the first batch to look at, counting from 0.
      stop: the number of the batch at which to stop recording, or None to go on.
      keep_batches: also writes each batch of a window, ids and all, for `replay`.
      callback: is given each report's statistics, as a dict that `json` can write: "batch", the number of
        its first batch; "batches"; the config's "path"; and under "features", each one's mean "bags", "ids",
        "distinct_rows" and "bad_ids" in a batch.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     recorder = Recorder(folder, [TableSpec("item", 5000, 16)], interval=10)
    ...     for step in range(20):
    ...         _ = recorder.record(KeyedJagged.from_dict({"item": [[step, 7], [8]]}))
    ...     sorted(path.name for path in recorder.folder.iterdir())
    ['config_00000000.json', 'config_00000010.json']
    """

    def __init__(
        self,
        directory: files.Path,
        specs: Iterable[TableSpec],
        features: Iterable[FeatureSpec] | None = None,
        *,
        interval: int = 1000,
        window: int = 4,
        start: int = 0,
        stop: int | None = None,
        keep_batches: bool = False,
        callback: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        self._specs = checks.tables_and_features(specs, features)
        self._interval = whole_number("interval", interval, 1)
        self._window = min(whole_number("window", window, 1), self._interval)
        self._start = whole_number("start", start, 0)
        self._stop = None if stop is None else whole_number("stop", stop, self._start + 1)
        self._keeps = checks.flag("keep_batches", keep_batches)
        if callback is not None and not callable(callback):
            raise TypeError(f"`callback` must be a function of one dict, but got {callback!r:.80}.")
        self._callback = callback
        self._directory = files.local_path("directory", directory).absolute()
        self._folders = {os.getpid(): _new_run(self._directory)}
        self._lock, self._calls = threading.RLock(), 0
        self._open: tuple[int, Survey] | None = None  # the unfinished window's first batch, and its survey

    def __getstate__(self) -> dict[str, Any]:
        """A copy sent to a worker process starts a window and a folder of its own."""
        return vars(self) | {"_lock": None, "_folders": {}, "_open": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def folder(self) -> pathlib.Path:
        """Where this recorder's files go. Its copy in a worker process gets another.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     [Recorder(folder, [TableSpec("item", 5000, 16)]).folder.name for _ in range(2)]
        ['run_0', 'run_1']
        """
        if os.getpid() not in self._folders:
            self._folders[os.getpid()] = _new_run(self._directory)
        return self._folders[os.getpid()]

    def record(
        self, ids: KeyedJagged | Jagged, weights: Any = None, batch_sizes: Any = None
    ) -> Config | None:
        """Takes the next batch, as a lookup would. Call it outside `jit`.

        Returns:
          The config that was written, if this batch ended a window.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     recorder = Recorder(folder, [TableSpec("item", 5000, 16)], window=1)
        ...     recorder.record(Jagged.from_lists([[1, 2, 3], [4]])).bag_size
        (2,)
        """
        check_readable(ids, weights, batch_sizes)
        with self._lock:
            number, self._calls = self._calls, self._calls + 1
            position = (number - self._start) % self._interval
            if number < self._start or position >= self._window or number >= (self._stop or number + 1):
                return None
            if not position:
                self.flush()  # finishes the previous window, if its last batch raised an error
            first, survey = self._open or (number, Survey(*self._specs))
            batch = to_host(survey.features, ids, weights, batch_sizes)
            survey.add(batch)
            self._open = first, survey
            if self._keeps:
                batch_file.save(batch, self.folder / f"batch_{number:08}.npz")
            return self.flush() if position == self._window - 1 or number + 1 == self._stop else None

    def flush(self) -> Config | None:
        """Reports on the batches of an unfinished window, if there are any. Call it when the data ends.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     recorder = Recorder(folder, [TableSpec("item", 5000, 16)])
        ...     recorder.record(Jagged.from_lists([[1, 2, 3], [4]])), recorder.flush().batch_size
        (None, (2,))
        """
        with self._lock:
            if self._open is None:
                return None
            first, survey = self._open
            config, path = survey.config(), self.folder / f"config_{first:08}.json"
            config.save(path)
            self._open = None
            if self._callback is not None:
                features = survey.statistics()
                self._callback(
                    {"batch": first, "batches": survey.batches, "path": str(path), "features": features}
                )
            return config


def _new_run(directory: pathlib.Path) -> pathlib.Path:
    """Makes the next unused run folder. `mkdir` is atomic, so two processes never get the same one."""
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"`directory` is the file {directory}; pass a folder.")
    directory.mkdir(parents=True, exist_ok=True)
    taken = [int(found[1]) for name in os.listdir(directory) if (found := re.fullmatch("run_([0-9]+)", name))]
    numbers = itertools.count(max(taken, default=-1) + 1)
    while True:
        try:
            (folder := directory / f"run_{next(numbers)}").mkdir()
            return folder
        except FileExistsError:
            continue
