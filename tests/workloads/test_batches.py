"""Generated batches against their formulas and FBGEMM's generator, and batches replayed from files."""

import dataclasses
import io
import json
import re
import tracemalloc
import zipfile

import jax
import numpy as np
import pytest
from workload_cases import FIXTURES, STORED, TWINS, bags_of, ids_and_lengths

import jaxembed as je
from jaxembed.workloads import Config, Zipf, generate, replay


def draw_ids(law, rows, size):
    (batch,) = generate(Config([je.TableSpec("a", rows, 4)], batch_size=1, bag_size=size, ids=law), 1)
    return np.asarray(batch.ids.values)


def by_popularity(ids, rows):
    return np.sort(np.bincount(ids, minlength=rows))[::-1] / len(ids)


@pytest.mark.parametrize("theirs", json.loads((FIXTURES / "fbgemm_facts.json").read_text())["histograms"])
def test_ids_are_as_popular_as_fbgemms(theirs):
    ids = draw_ids(Zipf(theirs["exponent"], theirs["shift"], theirs["hitters"]), 24, 100_000)
    counts = np.sort(theirs["counts"])[::-1]
    assert (abs(by_popularity(ids, 24) * len(ids) - counts) < 3 * np.sqrt(2 * counts)).all()


@pytest.mark.parametrize("exponent", [0, 0.5, 1, 1.05, 2])
def test_as_many_rows_are_read_as_the_formula_says(exponent):
    rows, size = 300_000, 200_000
    chances = (np.arange(2, rows) + 5.0) ** -exponent
    chances = np.concatenate([[0.1, 0.05], 0.85 * chances / chances.sum()])
    ids = draw_ids(Zipf(exponent, 5, [0.1, 0.05]), rows, size)
    expected = (1 - (1 - chances) ** size).sum()
    assert abs(len(np.unique(ids)) - expected) < 3 * np.sqrt(expected)
    np.testing.assert_allclose(by_popularity(ids, rows)[:2], np.sort(chances)[::-1][:2], rtol=0.03)


def test_hitters_that_fill_a_table_or_take_every_id():
    shares = by_popularity(draw_ids(Zipf(1, hitters=[0.3, 0.1, 0.2]), 2, 20_000), 2)
    np.testing.assert_allclose(shares, [0.75, 0.25], atol=0.01)
    assert len(set(draw_ids(Zipf(1, hitters=[0.5, 0, 0.50001]), 1000, 20_000))) == 2


@pytest.mark.parametrize("exponent", [0, 1.05])
def test_the_tallest_table_is_covered_without_an_array_of_its_size(exponent):
    tracemalloc.start()
    ids = draw_ids(Zipf(exponent), 2**31, 10_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**23
    assert ids.min() >= 0
    assert np.bincount(np.unique(ids) >> 28).min() > len(np.unique(ids)) / 10


@pytest.mark.parametrize(("mean", "spread"), [(0.9, 0.3), (1, 0.3), (2, 6), (10, 5), (500, 1), (0.1, 0.5)])
def test_bag_sizes_have_the_mean_and_deviation_asked_for(mean, spread):
    config = Config(TWINS[:1], batch_size=int(1e6 / max(mean, 10)), bag_size=mean, bag_spread=spread)
    ((_, lengths),) = bags_of(next(generate(config, 1)), 1)
    assert [lengths.mean(), lengths.std()] == pytest.approx([mean, spread], rel=0.04)


def test_long_bags_hold_the_same_ids_as_short_ones_from_their_own_table():
    specs = [je.TableSpec("a", 1000, 4), je.TableSpec("b", 10, 4)]
    (a, lengths), (b, _) = bags_of(
        next(generate(Config(specs, batch_size=4000, bag_size=10, bag_spread=5), 1)), 2
    )
    short = np.repeat(lengths < 6, lengths)
    assert [a[short].mean(), a[~short].mean(), b.mean()] == pytest.approx([499.5, 499.5, 4.5], rel=0.04)


def test_reuse_copies_from_the_same_feature_of_the_batch_before():
    specs = [je.TableSpec(name, 2**31, 4) for name in "abc"]
    config = Config(specs, batch_size=500, bag_size=4, bag_spread=2, reuse=[0, 0.3, 1])
    for reuse, (ids, _) in zip(config.reuse, ids_and_lengths(generate(config, 3), 3), strict=True):
        copied = np.isin(ids[2], ids[1])
        assert [copied[:1000].mean(), copied[1000:].mean()] == pytest.approx([reuse] * 2, abs=0.04)
        assert len(set(ids[2])) == len(ids[2])


@pytest.mark.parametrize("name", STORED)
def test_batches_differ_but_have_one_shape_and_follow_the_seed(name):
    def ids(count, seed):
        return [
            x.ids.values.tolist()[: int(np.asarray(x.ids.offsets)[-1])]
            for x in generate(config, count, seed=seed)
        ]

    config = STORED[name]
    batches = list(generate(config, 6))
    assert len({str(jax.tree.map(jax.typeof, batch)) for batch in batches}) == 1
    assert max(np.asarray(batch.ids.offsets)[-1] for batch in batches) == batches[0].ids.capacity
    assert ids(2, 1) == ids(4, 1)[:2] != ids(2, 2)
    assert len(set(map(tuple, ids(4, 1)))) == 4
    assert ids(0, 1) == []


def test_counts_and_spreads_past_the_limits_are_refused_at_once():
    assert next(generate(STORED["plain"], 10**18)).ids.capacity == 640
    with pytest.raises(ValueError, match=r"`count` is 1,000,000,000, .*itertools.cycle"):
        generate(STORED["shared"], 10**9)
    with pytest.raises(ValueError, match="past the limit"):
        generate(dataclasses.replace(STORED["plain"], bag_size=2**21, bag_spread=2**23), 9)
    with pytest.raises(TypeError, match=r"Config\.load"):
        generate("config.json", 1)


def test_stored_batches_load():
    fixed, variable = (next(replay(FIXTURES / f"batch_1_{name}.npz")) for name in ("fixed", "variable"))
    assert {key: x.to_lists() for key, x in fixed.ids.to_dict().items()} == {
        "a": [[1, 2], []],
        "b": [[3], [4]],
    }
    assert (fixed.weights.tolist(), fixed.batch_sizes) == ([0.5, 1, 2, 4], None)
    assert variable.ids.to_lists() == [[1, 2], [3], [], [4]]
    assert (variable.weights, variable.batch_sizes.tolist()) == (None, [[1, 0], [2, 1]])


def test_files_are_replayed_in_order_and_in_one_shape(tmp_path):
    keys = ["a", "b"]
    np.savez(tmp_path / "9.npz", ids=np.array([0, 1, 2, 3, 0], ">u8"), offsets=[1, 2, 2, 3, 4], keys=keys)
    np.savez_compressed(tmp_path / "10.npz", ids=[4, -1], offsets=np.array([0, 1, 2], np.uint8), keys=keys)
    np.savez(tmp_path / "11.npz", ids=[], offsets=[0], keys=keys)
    for stray in ("._9.npz", "notes.txt"):
        (tmp_path / stray).write_text("not a batch")
    batches = list(replay(tmp_path))
    assert [x.ids.offsets.tolist() for x in batches] == [[0, 1, 1, 2, 3], [0, 1, 1, 2, 2], [0] * 5]
    assert [x.ids.values.tolist() for x in batches] == [[1, 2, 3], [4, -1, 0], [0, 0, 0]]
    assert [x.ids.values.tolist() for x in replay([str(tmp_path / "10.npz")] * 2)] == [[4, -1]] * 2


class Trap:
    def __reduce__(self):
        return pytest.fail, ("The file was unpickled.",)


def test_a_bad_file_is_refused_before_any_batch_is_given(tmp_path):
    good, bad = tmp_path / "good.npz", tmp_path / "bad.npz"
    arrays = {"ids": [1, 2, 3], "offsets": [0, 1, 3]}
    np.savez(good, **arrays)
    for changes, message in [
        ({"ids": np.array([Trap()] * 3)}, "`ids` is damaged or pickled"),
        ({"ids": [1.0, 2, 3]}, "`ids` must be integers"),
        ({"ids": [[1, 2, 3]]}, "`ids` must be one-dimensional"),
        ({"ids": [1, 2**32 + 3, 3]}, "4294967299, which does not fit"),
        ({"offsets": [0, 3, 2]}, "`offsets` must not decrease"),
        ({"offsets": [0, 1, 4]}, "`offsets[2]` is 4, past the end"),
        ({"offsets": []}, "`offsets` is empty"),
        ({"offsets": [0, 3]}, "differ in their number of bags"),
        ({"weights": [1.0]}, "`weights` is float64[1], but there are 3 ids"),
        ({"weights": [1.0, 2, 3]}, "differ in having `weights`"),
        ({"weight": [1.0, 2, 3]}, "'weight'], but a batch has"),
        ({"keys": ["a", "b", "c"]}, "not a multiple of the 3 features"),
        ({"keys": ["a", "a"]}, "keys must be distinct"),
        ({"batch_sizes": [2, 1]}, "`batch_sizes` is [[2], [1]], but there are 2 bags"),
        ({"jaxembed_batch": 2, "new": 1}, "has format 2, but this version reads 1; upgrade"),
    ]:
        np.savez(bad, **arrays | changes)
        with pytest.raises(ValueError, match=re.escape(message)) as caught:
            replay([good, bad])
        assert "bad.npz" in str(caught.value)

    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<i8", "fortran_order": False, "shape": (2**50,)})
    with zipfile.ZipFile(bad, "w") as archive:
        for name in arrays:
            archive.writestr(f"{name}.npy", header.getvalue())
    for content in (bad.read_bytes(), good.read_bytes()[:-30], b""):
        bad.write_bytes(content)
        with pytest.raises(ValueError, match=r"bad\.npz: .*damaged"):
            replay(bad)


def test_damage_anywhere_in_a_file_is_reported_or_harmless(tmp_path):
    path = tmp_path / "batch.npz"
    np.savez_compressed(path, ids=[1, 2, 3], offsets=[0, 1, 3])
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x4D]) + whole[at + 1 :])
        try:
            assert next(replay(path)).ids.to_lists() == [[1], [2, 3]]
        except ValueError as error:
            assert "batch.npz: " in str(error)


def test_paths_without_batches(tmp_path):
    (tmp_path / "run_0").mkdir()
    with pytest.raises(FileNotFoundError, match=r"one of its folders, \['run_0'\]"):
        replay(tmp_path)
    with pytest.raises(FileNotFoundError, match="keep_batches=True"):
        replay(tmp_path / "run_0")
    with pytest.raises(FileNotFoundError, match="absent"):
        replay(tmp_path / "absent.npz")
    with pytest.raises(ValueError, match="`paths` is empty"):
        replay([])
