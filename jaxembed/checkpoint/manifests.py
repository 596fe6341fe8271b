"""The manifest: the JSON file that describes a checkpoint's contents."""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxembed.checkpoint.entries import Entry, describe, features_of, keys_of
from jaxembed.data.specs import FeatureSpec, Managed
from jaxembed.host import drafts

FORMATS = 1, 2, 3, 4  # all can be read; 4 is written if there are managed tables, and otherwise 3


def of(tree: Any, entries: Sequence[Entry], checksums: Mapping[str, int]) -> dict[str, Any]:
    """Returns the manifest fields that are known before writing. Entries without a checksum go in chunks."""
    leaves = jax.tree.leaves(tree)
    places = {
        x.key: {"crc32": checksums[x.key]} if x.key in checksums else {"sharded": True} for x in entries
    }
    return {
        "format": 4 if any(x.managed for x in entries) else 3,
        "arrays": {x.key: describe(x, leaves[x.leaf]) | places[x.key] for x in entries},
        "features": features_of(tree),
        "keys": keys_of(tree),
        "processes": jax.process_count(),
    }


def encode(manifest: dict[str, Any]) -> str:
    return json.dumps(manifest | {"crc32": _checksum(manifest)})


def decode(text: bytes) -> dict[str, Any]:
    """Parses a manifest, and raises (any type of error) if it is damaged. A newer one gives only `format`."""
    manifest = json.loads(text)
    if type(version := manifest["format"]) is not int or version < 1:
        raise ValueError(f"its format is {version!r}")
    if version > FORMATS[-1]:
        return {"format": version}
    if version >= 3 or manifest.keys() & {"crc32", "data", "lists"}:
        if manifest.pop("crc32") != _checksum(manifest) or not drafts.is_ours(manifest["data"]):
            raise ValueError("the checksum of its manifest is wrong")
    elif manifest.keys() - {"format", "arrays", "features", "keys", "processes"}:
        raise ValueError(f"its manifest has the fields {list(manifest)}")
    for key, about in manifest["arrays"].items():
        if not _is_sound(key, about) or ("sharded" in about and type(manifest["processes"]) is not int):
            raise ValueError(f"its manifest has {about} for {key!r}")
    for owner in manifest["features"].keys() | {
        x["owner"] for x in manifest["arrays"].values() if "owner" in x
    }:
        if not features(manifest, owner):
            raise ValueError(f"its manifest has no features for {owner!r}")
    return dict(manifest)


def features(manifest: Mapping[str, Any], owner: str) -> list[FeatureSpec]:
    """Returns the features of the `Tables` at the path `owner`, each with the key that it reads."""
    keys = manifest.get("keys", {}).get(owner, {})
    return [
        FeatureSpec(name, table, pooling, key=keys.get(name, name))
        for name, table, pooling in manifest["features"].get(owner, ())
    ]


def _is_sound(key: str, about: dict[str, Any]) -> bool:
    types: dict[str, type] = {"shape": list, "dtype": str}
    types |= {"sharded": bool} if "sharded" in about else {"crc32": int}
    if "managed" in about:
        Managed(**about["managed"])  # raises unless it is a policy
        types["managed"] = dict
    if key.startswith("table:"):
        types |= {"owner": str, "table": str}
    elif about["dtype"] is None and about["shape"] == []:  # a Python number
        types["dtype"] = type(None)
    return {name: type(x) for name, x in about.items()} == types and all(
        type(x) is int for x in about["shape"]
    )


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
