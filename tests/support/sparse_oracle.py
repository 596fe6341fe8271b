"""The sparse ops as loops over Python lists."""

import itertools


def bucket_and_id(given, size, count, blocks, edges, bits=32):
    number = given % 2**bits
    if edges is None:
        per_bucket = blocks // count
        if number < size * blocks:
            return divmod(number, size * per_bucket)
        return number % blocks // per_bucket, number // blocks
    probe = number if size else number % blocks * edges[-1] // blocks
    for bucket, (start, stop) in enumerate(itertools.pairwise(edges)):
        if start <= probe < stop:
            return bucket, number - start if size else number // blocks
    return probe % count, number // (count if size else blocks)


def is_held(given, size, blocks, edges):
    low, high = (edges[0], edges[-1]) if edges else (0, size * blocks)
    return given >= 0 and (size == 0 or low <= given < high)


def bucketize(bags, features, sizes, count, wrap, total_num_blocks=None, boundaries=None, keep_ids=None):
    """The fields of the op's result, where `features` gives each bag's, and the weights are 0, 1, 2, ..."""
    shards, buckets = [[[] for _ in bags] for _ in range(count)], []
    for at, (bag, feature) in enumerate(zip(bags, features, strict=True)):
        for along, given in enumerate(bag):
            blocks = total_num_blocks[feature] if total_num_blocks else count
            bucket, new = bucket_and_id(
                given, sizes[feature], count, blocks, boundaries and boundaries[feature]
            )
            if not wrap and not is_held(given, sizes[feature], blocks, boundaries and boundaries[feature]):
                new = -1 if given == -1 else -(2**31)
            new = given if keep_ids and keep_ids[feature] else (new + 2**31) % 2**32 - 2**31
            shards[bucket][at].append((new, len(buckets), along))
            buckets.append(bucket)
    entries = [entry for shard in shards for bag in shard for entry in bag]
    ids, sources, positions = ([entry[field] for entry in entries] for field in range(3))
    places = sorted(range(len(sources)), key=sources.__getitem__)
    return [[len(bag) for shard in shards for bag in shard], ids, sources, positions, places, buckets]


def merge_requests(requests, ads):
    """`requests[r][f]` lists the rows of feature `f` for the ads of request `r`."""
    merged = [[row for request in requests for row in request[f]] for f in range(len(requests[0]))]
    return [row for rows in merged for row in rows + [[]] * (ads - len(rows))]
