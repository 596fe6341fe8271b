"""The metric that the examples report."""

import numpy as np


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """Returns the area under the ROC curve, from the ranks of the positives' scores. A tie counts half."""
    labels = np.asarray(labels, bool)
    positives, negatives = labels.sum(), (~labels).sum()
    if not positives or not negatives:
        raise ValueError("AUC needs both positive and negative examples; use more data.")
    _, inverse, counts = np.unique(scores, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - (counts - 1) / 2)[inverse]
    return float((ranks[labels].mean() - (positives + 1) / 2) / negatives)
