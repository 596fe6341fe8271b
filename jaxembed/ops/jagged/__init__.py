"""Ops on `Jagged` values.

Each public function checks its arguments and calls a `custom_vjp`, which calls an op. Ops take plain arrays
of values and offsets, clip the offsets to the buffer, and are never given an empty array.

A check of traced arguments cannot raise, so it returns a *fault*, which is a traced boolean. On a fault, the
op is given *void* offsets, which are all -1, and it fills its result with NaN. See `data/faults.py`.
"""
