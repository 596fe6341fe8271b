"""Lookups and optimizers as float64 NumPy loops, sharing no code with the library.

`arrays` maps table names to arrays; `bags` and `weights` map feature names to lists of lists.
"""

import collections

import numpy as np


def _terms(arrays, features, bags, weights):
    """Yields (table, row, factor, sample, columns) for each good id."""
    column = 0
    for feature in features:
        rows, dim = arrays[feature.table].shape
        for sample, bag in enumerate(bags[feature.name]):
            a = np.ones(len(bag)) if weights is None else np.array(weights[feature.name][sample], np.float64)
            divisor = {"sum": 1, "mean": len(bag), "weighted_mean": a.sum(), "sqrtn": np.sqrt(a @ a)}[
                feature.pooling
            ]
            for row, weight in zip(bag, a, strict=True):
                if 0 <= row < rows:
                    yield (
                        feature.table,
                        row,
                        weight / divisor if divisor else 0,
                        sample,
                        slice(column, column + dim),
                    )
        column += dim


def pooled(arrays, features, bags, weights=None):
    output = np.zeros((len(bags[features[0].name]), sum(arrays[f.table].shape[1] for f in features)))
    for table, row, factor, sample, columns in _terms(arrays, features, bags, weights):
        output[sample, columns] += factor * arrays[table][row].astype(np.float64)
    return output


def row_gradients(arrays, features, bags, cotangent, weights=None):
    """The summed gradient of each touched (table, row)."""
    gradients = collections.defaultdict(float)
    for table, row, factor, sample, columns in _terms(arrays, features, bags, weights):
        gradients[table, row] += factor * np.asarray(cotangent[sample, columns], np.float64)
    return gradients


def dense_gradient(arrays, features, bags, cotangent, weights=None):
    dense = {name: np.zeros(array.shape) for name, array in arrays.items()}
    for (table, row), gradient in row_gradients(arrays, features, bags, cotangent, weights).items():
        dense[table][row] = gradient
    return dense


def weight_gradient(arrays, features, bags, cotangent, weights):
    """By central differences, in the order of `weights`."""
    weights = {name: [list(map(float, bag)) for bag in rows] for name, rows in weights.items()}
    gradient = []
    for bag in (bag for rows in weights.values() for bag in rows):
        for at, weight in enumerate(bag):
            ends = []
            for step in (1e-6, -1e-6, 0):
                bag[at] = weight + step
                ends.append((pooled(arrays, features, bags, weights) * cotangent).sum())
            gradient.append((ends[0] - ends[1]) / 2e-6)
    return np.array(gradient)


# Each rule takes a row, its gradient, its state (a dict that starts as zeros) and the step, from 1.


def sgd(w, g, state, t, lr):
    return w - lr * g


def adagrad(w, g, state, t, lr, eps=1e-8):
    state["v"] += g * g
    return w - lr * g / (np.sqrt(state["v"]) + eps)


def rowwise_adagrad(w, g, state, t, lr, eps=1e-8, weight_decay=0.0, decay_mode="decoupled"):
    h = g + weight_decay * w if decay_mode == "l2" else g
    state["v"] += np.mean(h * h)
    step = lr / (np.sqrt(state["v"]) + eps)
    return (1 - (step if decay_mode == "l2" else lr) * weight_decay) * w - step * g


def adam(w, g, state, t, lr, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0.0):
    state["m"] = b1 * state["m"] + (1 - b1) * g
    state["v"] = b2 * state["v"] + (1 - b2) * g * g
    return w - lr * (state["m"] / (1 - b1**t) / (np.sqrt(state["v"] / (1 - b2**t)) + eps) + weight_decay * w)
