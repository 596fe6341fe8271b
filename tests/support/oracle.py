"""Lookups and optimizers as float64 NumPy loops, sharing no code with the library.

`arrays` maps table names to arrays; `bags` and `weights` map feature names to lists of lists.
"""

import collections
import functools

import numpy as np


def _terms(arrays, features, bags, weights):
    """Yields (table, row, factor, sample, columns) for each good id. For "max", each column has a factor."""
    column = 0
    for feature in features:
        rows, dim = arrays[feature.table].shape
        for sample, bag in enumerate(bags[feature.name]):
            a = np.ones(len(bag)) if weights is None else np.array(weights[feature.name][sample], np.float64)
            if feature.pooling == "max":
                good = [(row, weight) for row, weight in zip(bag, a, strict=True) if 0 <= row < rows]
                values = np.array([weight * arrays[feature.table][row] for row, weight in good]).reshape(
                    -1, dim
                )
                for at, (row, weight) in enumerate(good):
                    factors = weight * (values.argmax(0) == at)
                    yield feature.table, row, factors, sample, slice(column, column + dim)
                continue
            real = a[np.array(bag) != -1]
            divisors = {"mean": len(real), "weighted_mean": real.sum(), "sqrtn": np.sqrt(real @ real)}
            divisor = divisors.get(feature.pooling, 1)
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


def ftrl(
    w, g, state, t, lr, l1=0, l2=0, l2_shrinkage=0, beta=0, lr_power=-0.5, initial_accumulator_value=0.1
):
    """The paper's form, with its linear term. That starts with a proximal term around the initial value."""
    state["n"] += g * g
    q = (beta + (initial_accumulator_value + state["n"]) ** -lr_power) / lr + 2 * l2
    state["z"] += g + 2 * l2_shrinkage * w - (q - state["q"]) * w
    state["q"] = q
    return np.where(abs(state["z"]) <= l1, 0, (np.sign(state["z"]) * l1 - state["z"]) / q)


def adagrad(w, g, state, t, lr, eps=1e-8, initial_accumulator_value=0.0):
    state.setdefault("v", initial_accumulator_value)
    state["v"] += g * g
    return w - lr * g / (np.sqrt(state["v"]) + eps)


def rowwise_adagrad(
    w, g, state, t, lr, eps=1e-8, weight_decay=0.0, decay_mode="decoupled", initial_accumulator_value=0.0
):
    state.setdefault("v", initial_accumulator_value)
    h = g + weight_decay * w if decay_mode == "l2" else g
    state["v"] += np.mean(h * h)
    step = lr / (np.sqrt(state["v"]) + eps)
    return (1 - (step if decay_mode == "l2" else lr) * weight_decay) * w - step * g


def _adam_step(w, g, state, t, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0.0, partial=False):
    state["m"] = b1 * state["m"] + (1 - b1) * g
    state["v"] = b2 * state["v"] + (1 - b2) * (np.mean(g * g) if partial else g * g)
    return state["m"] / (1 - b1**t) / (np.sqrt(state["v"] / (1 - b2**t)) + eps) + weight_decay * w


def _ratio(above, below):
    return above / below if above and below else 1


def adam(w, g, state, t, lr, rowwise_bias_correction=False, **options):
    state["seen"] += 1
    return w - lr * _adam_step(w, g, state, state["seen"] if rowwise_bias_correction else t, **options)


def lamb(w, g, state, t, lr, **options):
    u = _adam_step(w, g, state, t, **options)
    return w - lr * _ratio(np.linalg.norm(w), np.linalg.norm(u)) * u


partial_rowwise_adam = functools.partial(adam, partial=True)
partial_rowwise_lamb = functools.partial(lamb, partial=True)


def lars(w, g, state, t, lr, momentum=0.9, trust_coefficient=0.001, weight_decay=0.0):
    size = np.linalg.norm(w)
    trust = _ratio(trust_coefficient * size, np.linalg.norm(g) + weight_decay * size)
    state["m"] = momentum * state["m"] + lr * trust * (g + weight_decay * w)
    return w - state["m"]


def _count(state, t, halflife):
    gap, state["p"] = t - state["p"] if state["p"] else 1, t
    if halflife > 0:
        state["c"] *= 2 ** (-gap / halflife)
    state["c"] = 1 if halflife == 0 else state["c"] + 1
    return state["c"], gap


def counter_adagrad(
    w,
    g,
    state,
    t,
    lr,
    largest,
    weight_decay=0.0,
    decay_mode="decoupled",
    halflife=-1,
    adjustment_iter=-1,
    adjustment_ub=1.0,
    rate_mode="equal",
    tail_threshold=0.0,
    threshold_is_ratio=False,
):
    c, gap = _count(state, t, halflife)
    state["v"] += np.mean((g + weight_decay * w if decay_mode == "l2" else g) ** 2)
    a = alpha = lr / (np.sqrt(state["v"]) + 1e-8)
    if t <= adjustment_iter:
        return w - a * g
    if c > (np.floor(tail_threshold * largest) if threshold_is_ratio else tail_threshold):
        a = {
            "equal": alpha,
            "tail_increase": alpha * np.clip((largest / (c + 1)) ** adjustment_ub, 1, 10),
            "tail_decrease": alpha * np.clip(((c + 1) / largest) ** adjustment_ub, 0.1, 1),
            "counter_sgd": lr / (np.sqrt(adjustment_ub * c) + 1e-8),
        }[rate_mode]
    if decay_mode != "adagradw":
        return (1 - halflife / c * weight_decay * (alpha if decay_mode == "l2" else lr)) * w - a * g
    a = {-1: alpha * np.sqrt(c), -2: min(lr * c, adjustment_ub) * alpha / lr}.get(halflife, a)
    missed = (1 - lr * weight_decay) ** (min(gap, t - adjustment_iter) - 1)
    return missed * ((1 - lr * weight_decay) * w - a * g)


def cowclip_adagrad(
    w,
    g,
    state,
    t,
    lr,
    weight_decay=0.0,
    decay_mode="decoupled",
    norm_coefficient=0.0,
    lower_bound=0.0,
    halflife=-1,
):
    c, _ = _count(state, t, halflife)
    h = g + weight_decay * w if decay_mode == "l2" else g
    state["v"] += np.mean(h * h)
    most = c * max(norm_coefficient * np.linalg.norm(w), lower_bound)
    a = lr / (np.sqrt(state["v"]) + 1e-8) * min(1, most / np.linalg.norm(h) if h.any() else 1)
    return (1 - weight_decay * (a if decay_mode == "l2" else lr)) * w - a * g


def missed_decay(state, t, lr, weight_decay, lower_bound=0.0):
    return max(lower_bound, (1 - lr * weight_decay) ** (t - state["p"] - 1)) if state["p"] else 1


def lazy_decay(w, g, state, t, lr, weight_decay, start_step=0, lower_bound=0.0):
    w = w * missed_decay(state, t, lr, weight_decay, lower_bound)
    state["p"] = t if t >= start_step else 0
    return rowwise_adagrad(w, g, state, t, lr, weight_decay=weight_decay)


def max_norm(w, g, state, t, lr, max_norm):
    w = rowwise_adagrad(w, g, state, t, lr)
    return w * min(1, max_norm / np.linalg.norm(w)) if w.any() else w


def variable_batch(arrays, features, bags, sizes, weights=None):
    """The blocks of a lookup in which feature `f` has `sizes[f][r]` bags from rank `r`."""
    return [
        pooled(arrays, [feature], bags, weights)[sum(mine[:rank]) : sum(mine[: rank + 1])].ravel()
        for rank in range(len(sizes[0]))
        for feature, mine in zip(features, sizes, strict=True)
    ]
