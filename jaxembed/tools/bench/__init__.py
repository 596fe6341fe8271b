"""`jaxembed bench`, with the runner and report that `python -m benchmarks` also uses.

A *workload* describes tables and the batches that read them. A *problem* holds inputs, and checks results
against NumPy. A *contender* is a library, or one of jaxembed's implementations, that solves problems. A
*measure* names what was timed, such as "lookup" or "step".
"""
