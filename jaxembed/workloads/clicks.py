"""Synthetic clicks for the demo, and the AUC metric."""

from typing import NamedTuple

import jax
import numpy as np

from jaxembed.data.jagged import KeyedJagged

USERS, ITEMS, TOPICS, DENSE_FEATURES = 10_000, 2_000, 8, 4
LONGEST_HISTORY = 12


class Clicks(NamedTuple):
    ids: KeyedJagged  # "user", "item", and "history": items the user saw before
    dense: jax.Array | np.ndarray
    labels: jax.Array | np.ndarray


class ClickSource:
    """Each user likes one topic, which most of their history shows. Whether they click depends on whether
    the item is of that topic, on the item's appeal, on their own eagerness, and on the dense features.

    With `raw_ids`, ids are scattered over 64 bits, as hashes would be.
    """

    def __init__(self, seed: int, raw_ids: bool = False) -> None:
        self._raw_ids = raw_ids
        self._rng = rng = np.random.default_rng(seed)
        self._liked_topic = rng.integers(TOPICS, size=USERS)
        self._eagerness = rng.normal(0, 0.5, USERS)
        self._appeal = rng.normal(0, 1.3, ITEMS)
        self._dense_effect = rng.normal(0, 0.2, DENSE_FEATURES)

    def draw(self, size: int) -> dict[str, np.ndarray]:
        """Returns the columns of a new batch. Histories are padded with -1."""
        rng = self._rng
        users = self._popular(USERS, size)
        liked = self._liked_topic[users]
        items = self._items(liked, 0.4)
        lengths = rng.integers(LONGEST_HISTORY + 1, size=size)
        history = np.full((size, LONGEST_HISTORY), -1)
        history[np.arange(LONGEST_HISTORY) < lengths[:, None]] = self._items(np.repeat(liked, lengths), 0.8)
        dense = rng.standard_normal((size, DENSE_FEATURES), np.float32)
        logits = 2.5 * (items % TOPICS == liked) + self._appeal[items] + self._eagerness[users] - 1.5
        labels = rng.logistic(size=size) < logits + dense @ self._dense_effect
        ids = {"user": users, "item": items, "history": history}
        if self._raw_ids:
            ids = {key: np.where(x == -1, -1, x * np.int64(0x5851F42D4C957F2D)) for key, x in ids.items()}
        return ids | {"dense": dense, "label": labels.astype("f")}

    def _popular(self, count: int, size: int) -> np.ndarray:
        return (count * self._rng.random(size) ** 2).astype(np.int32)

    def _items(self, topics: np.ndarray, loyalty: float) -> np.ndarray:
        """Draws an item for each topic. It is of that topic with probability `loyalty`, or else of any."""
        size = len(topics)
        topics = np.where(self._rng.random(size) < loyalty, topics, self._rng.integers(TOPICS, size=size))
        return self._popular(ITEMS // TOPICS, size) * TOPICS + topics


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """Returns the probability that a positive example outscores a negative one. A tie counts half."""
    labels, scores = np.asarray(labels, bool), np.asarray(scores)
    positives, negatives = scores[labels], np.sort(scores[~labels])
    if not len(positives) or not len(negatives):
        raise ValueError("AUC needs both positive and negative examples; use more data.")
    beaten = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(beaten.mean() / 2 / len(negatives))
