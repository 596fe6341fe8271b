"""Ops on `Jagged` values.

Each public function checks its arguments and calls a `custom_vjp`, which calls an op. Ops take bare
values and offsets, clip the offsets to the buffer, and are never given an empty array. The checks of
traced arguments give a fault, which an op learns of by void offsets (see `data/faults.py`).
"""
