"""Tells a cache of compiled kernels when their source has changed."""

import functools
import hashlib
import pathlib


@functools.cache
def source_hash(backend: str) -> str:
    """Returns a hash of the source of a backend's package, and of the code that all backends share."""
    package, sources = pathlib.Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(x for part in (backend, "backends") for x in (package / part).rglob("[!.]*.py")):
        sources.update(path.read_bytes())
    return sources.hexdigest()
