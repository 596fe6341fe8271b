"""Quantized bytes and lookups against those recorded from FBGEMM."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, assert_close, assert_same_bits

import jaxembed as je
from jaxembed import ops

FORMATS = ("int8", "int4", "int2", "fp8", "float16", "float32")


@functools.cache
def recordings(device):
    path = ROOT / f"tests/fixtures/fbgemm_quantize{'_gpu' * (device == 'gpu')}.npz"
    if device == "gpu" and not path.exists():
        pytest.skip(f"{path.name} has not been recorded; run record_fbgemm_quantize.py on a GPU")
    cases = {}
    for key, array in np.load(path).items():
        name, field = key.split("/")
        cases.setdefault(name, {})[field] = array
    return cases


def cases(device, kind):
    found = [(name.split()[1:], x) for name, x in recordings(device).items() if name.split()[0] == kind]
    assert found
    return found


def check(case, encoded, decoded, tolerance=0.0):
    """`tolerance` is relative to a row's largest value."""
    np.testing.assert_array_equal(np.asarray(encoded).view(np.uint8), case["encoded"].view(np.uint8))
    assert decoded.shape == case["decoded"].shape
    bound = tolerance * abs(case["decoded"]).max(-1, keepdims=True)
    assert (abs(np.asarray(decoded) - case["decoded"]) <= bound).all()


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_mx4(implementation, device):
    for (format, rounding, size), case in cases(device, "mx4"):
        options = {"group_size": int(size), "format": format, "implementation": implementation}
        encoded = ops.quantize_mx4(case["input"], rounding=rounding, **options)
        check(case, encoded, ops.dequantize_mx4(encoded, **options))


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_rowwise(implementation, device):
    for (bits, scale_dtype, _), case in cases(device, "rowwise"):
        options = {"bits": int(bits), "scale_dtype": scale_dtype, "implementation": implementation}
        encoded = ops.quantize_rowwise(case["input"], **options)
        # With a float32 scale, a fused multiply-add may change the last bit.
        check(case, encoded, ops.dequantize_rowwise(encoded, **options), 3e-7 * (scale_dtype == "float32"))


def test_rowwise_with_a_given_range(implementation):
    case = recordings("cpu")["min_max"]
    encoded = ops.quantize_rowwise(case["input"], 4, min_max=case["min_max"], implementation=implementation)
    assert_same_bits(encoded, case["encoded"])


def test_rowwise_layouts_of_the_gpu(implementation):
    mixed, aligned = recordings("gpu")["mixed"], recordings("gpu")["aligned"]
    decoded = ops.dequantize_rowwise(mixed["encoded"], dim=[8, 16], implementation=implementation)
    check(mixed, mixed["encoded"], decoded, 3e-7)
    encoded = ops.quantize_rowwise(aligned["input"], alignment=4, implementation=implementation)
    written = np.r_[:10, 12:20]  # FBGEMM leaves the padding unset
    assert_same_bits(encoded[:, written], aligned["encoded"][:, written])


def test_hfp8():
    for (bits, bias, most), case in cases("cpu", "hfp8"):
        encoded = ops.quantize_hfp8(case["input"], int(bits), int(bias), float(most))
        check(case, encoded, ops.dequantize_hfp8(encoded, int(bits), int(bias), max_value=float(most)))


def test_scaled_fp8_and_msfp():
    for (format,), case in cases("gpu", "fp8"):
        encoded = ops.quantize_fp8_rowwise(case["input"], format)
        check(case, encoded, ops.dequantize_fp8_rowwise(encoded, format), 3e-7)
    for _, case in cases("gpu", "padded"):
        encoded = ops.quantize_fp8_rowwise(case["input"], row_dim=16)
        check(case, encoded, ops.dequantize_fp8_rowwise(encoded, row_dim=16), 3e-7)
    case = recordings("gpu")["msfp"]
    np.testing.assert_array_equal(ops.fake_quantize_msfp(case["input"], 16, 3, 7, 240.0), case["decoded"])


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_codecs(implementation, device):
    for (format, *unscaled), case in cases(device, "codec"):
        codec = ops.Codec(
            format,
            row_dim=None if unscaled else 32,
            loss_scale=256.0 if format == "float16" else None,
            implementation=implementation,
        )
        most = (
            0.9375 if unscaled else 65_504 / 256 if format == "float16" else np.inf
        )  # FBGEMM cuts off there
        encoded, size = codec.encode(case["input"].clip(-most, most)), len(case["input"])
        assert (encoded.dtype, len(encoded)) == (codec.dtype, codec.encoded_size(size))
        check(case, encoded, codec.decode(encoded, size), 3e-7)


@pytest.mark.parametrize(("alignment", "pooling"), [(1, "sum"), (16, "mean")])
def test_serving(implementation, alignment, pooling):
    given, case = recordings("cpu")["serving"], recordings("cpu")[f"serving {alignment}"]
    features, formats = [je.FeatureSpec(x, x, pooling) for x in FORMATS], {x: x for x in FORMATS}
    trained = je.Tables.from_arrays(dict(zip(FORMATS, given["tables"], strict=True)), features)
    keep = {"int4": abs(given["indicator"]) > 0.5}
    tables = trained.quantize(formats, keep=keep, implementation=implementation)

    rows, remappings = {x: case[f"rows{at}"] for at, x in enumerate(FORMATS)}, {"int4": given["remapping"]}
    assert_same_bits((tables.to_fbgemm(alignment), tables.remappings), (rows, remappings))
    imported = je.QuantizedTables.from_fbgemm(
        trained.specs, rows, formats, features, remappings=remappings, row_alignment=alignment
    )
    assert_same_bits(imported, tables)
    ids = je.Jagged(jnp.asarray(given["ids"]), given["offsets"])
    assert_close(je.lookup(imported, ids, given["weights"], implementation=implementation), case["output"])
