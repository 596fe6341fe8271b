"""Quantized state dicts that TorchRec wrote, against what TorchRec looked up in them."""

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import ROOT, assert_close, assert_same_bits

import jaxembed as je
from jaxembed.checkpoint import load_safetensors, save_safetensors
from jaxembed.checkpoint.tensor_files import Tensor

FOLDER = ROOT / "tests/fixtures/torchrec_quantized"
WHOLE, SPLIT = FOLDER / "whole_rows.safetensors", FOLDER / "model.safetensors.index.json"
RECORDED = dict(np.load(FOLDER / "lookups.npz"))
BAGS = {
    "user": (9, 24, "int8"),
    "item": (7, 16, "int4"),
    "tag": (5, 16, "int2"),
    "shop": (4, 12, "float16"),
    "ad": (6, 24, "int8"),
}
SEQUENCES = {
    "word": (5, 8, "int8"),
    "page": (4, 8, "int4"),
    "hour": (3, 8, "int2"),
    "city": (2, 8, "float16"),
}
SPECS = {name: je.TableSpec(name, rows, dim) for name, (rows, dim, _) in (BAGS | SEQUENCES).items()}
FORMATS = {name: format for name, (_, _, format) in (BAGS | SEQUENCES).items()}
IDS = je.KeyedJagged(list(SPECS), RECORDED["ids"], np.cumsum([0, *RECORDED["lengths"].ravel()]))
USER = "bags.embedding_bags.user.weight"


def load(path, names=SPECS, features=None):
    specs = [SPECS[name] for name in names]
    return load_safetensors(path, specs, features, formats={name: FORMATS[name] for name in names})


def state_dict(split):
    paths = FOLDER.glob("model-*") if split else [WHOLE]
    return {key: x for path in paths for key, x in safetensors.numpy.load_file(path).items()}


def key_of(name):
    return f"bags.embedding_bags.{name}.weight" if name in BAGS else f"sequences.embeddings.{name}.weight"


def test_pooled_lookups_match_torchrec():
    order = RECORDED["pooled_keys"].tolist()
    assert order == ["user", "tag", "shop", "ad", "item"]  # quantizing groups the tables by their pooling
    features = [je.FeatureSpec(name, name, "mean" if name == "item" else "sum") for name in order]
    assert_close(jax.jit(je.lookup)(load(WHOLE, BAGS, features), IDS), RECORDED["pooled"], 1e-6)


def test_sequence_lookups_match_torchrec():
    found = jax.jit(je.lookup_sequence)(load(SPLIT, SEQUENCES), IDS.select(list(SEQUENCES)))
    for name in SEQUENCES:
        expected = RECORDED[f"sequence.{name}"]
        assert 0 < len(expected) == found[name].offsets[-1]
        assert_close(np.asarray(found[name].values)[: len(expected)], expected, 1e-6)


def test_every_layout_and_entry_point_keeps_torchrecs_bytes(tmp_path):
    whole, split = state_dict(False), state_dict(True)
    rows = {name: whole[key_of(name)] for name in SPECS}
    parts = {name: tuple(split.get(key_of(name) + x) for x in ("", "_qscale", "_qbias")) for name in SPECS}
    save_safetensors(tmp_path / "ours", load(SPLIT))
    found = [
        load(WHOLE),
        load(SPLIT),
        load_safetensors(SPLIT, SPECS.values(), formats={"shop": "float16", "city": np.float16}),
        load_safetensors(tmp_path / "ours"),
        load(tmp_path / "ours"),
        *(
            je.QuantizedTables.from_fbgemm(SPECS.values(), x, FORMATS, row_alignment=16)
            for x in (rows, parts)
        ),
    ]
    for tables in found:
        assert tables.formats == FORMATS
        assert_same_bits(tables.to_fbgemm(row_alignment=16), rows)


def test_rows_are_read_a_window_at_a_time(monkeypatch):
    def read(tensor, rows, read=Tensor.read):
        sizes.append((values := read(tensor, rows)).nbytes)
        return values

    sizes, rows = [], {name: state_dict(False)[key_of(name)] for name in ("ad", "user")}
    monkeypatch.setattr(Tensor, "read", read)
    monkeypatch.setattr("jaxembed.checkpoint.streaming.WINDOW", 100)  # three rows
    for path in (WHOLE, SPLIT):
        assert_same_bits(load(path, rows).to_fbgemm(16), rows)
    assert max(sizes) <= 100


def test_torchrecs_int8_codes_come_from_a_scale_and_bias_that_are_already_float16():
    values = np.concatenate([RECORDED["float.user"], RECORDED["float.ad"]])
    theirs = np.concatenate([state_dict(False)[key_of(name)][:, :28] for name in ("user", "ad")])
    rounded_first = jax.jit(lambda x: je.ops.quantize_rowwise(x, scale_dtype=np.float16, scale_first=True))
    assert_same_bits(rounded_first(values), theirs)
    ours = je.Tables.from_arrays({"t": values}).quantize("int8").to_fbgemm()["t"]
    assert abs(ours[:, 4:].astype(int) - theirs[:, 4:]).max() == 1


def test_our_own_rows_load_without_their_metadata(tmp_path):
    rows = {"user": state_dict(False)[USER][:2, :28].copy()}
    remapping = np.array([1, 0, -1] * 3, np.int32)
    safetensors.numpy.save_file(rows | {"user.index_remapping": remapping}, tmp_path / "x")
    tables = load_safetensors(tmp_path / "x", [SPECS["user"]], formats="int8", row_alignment=1)
    assert_same_bits((tables.to_fbgemm(), tables.remappings), (rows, {"user": remapping}))


@pytest.mark.parametrize(
    ("path", "spec", "options", "message"),
    [
        (WHOLE, None, {"formats": "int8"}, "records neither their dims nor their formats"),
        (WHOLE, SPECS["item"], {}, "rows of 16 bytes, .* fit int4 or int2. .* name it in `formats`"),
        (WHOLE, SPECS["user"], {}, "fit int8. The file does not record the format"),
        (WHOLE, SPECS["user"], {"formats": "int4"}, "fit int8, not int4"),
        (WHOLE, SPECS["user"], {"formats": "int8", "row_alignment": 1}, "row_alignment=1 fit no format"),
        (WHOLE, SPECS["user"], {"formats": "int8", "row_alignment": 0}, "`row_alignment`"),
        (WHOLE, SPECS["user"], {"formats": "qint8"}, "`formats` must be one of"),
        (WHOLE, SPECS["user"], {"formats": {"usr": "int8"}}, "'usr'"),
        (WHOLE, je.TableSpec("user", 10, 24), {"formats": "int8"}, "9 rows in the file, but 10"),
        (WHOLE, je.TableSpec("user", 9, 24, ids=je.Managed()), {"formats": "int8"}, "has no keys"),
        (WHOLE, je.TableSpec("head", 1, 2), {"formats": "int8"}, "holds unquantized.*call `quantize`"),
        (SPLIT, SPECS["item"], {"formats": "int8"}, "8 bytes of codes, .* fit int4, not int8"),
        (SPLIT, je.TableSpec("user", 9, 20), {}, "a dim of 20 fit no format"),
        (SPLIT, SPECS["shop"], {}, "fit float16. The file does not record the format"),
    ],
)
def test_what_the_bytes_do_not_determine_or_allow_is_named(path, spec, options, message):
    with pytest.raises(ValueError, match=message):
        load_safetensors(path, spec and [spec], **options)


def test_parts_that_do_not_belong_together_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"\['head'\] are not among the quantized"):
        load_safetensors(WHOLE, [SPECS["user"], je.TableSpec("head", 1, 2)], formats="int8")
    with pytest.raises(ValueError, match=r"word\.weight_qbias' is missing"):
        load(FOLDER / "model-00002-of-00003.safetensors", ["word"])
    codes, scale, bias = (state_dict(True)[USER + x] for x in ("", "_qscale", "_qbias"))
    tensors = {USER: codes, f"{USER}_qscale": scale.astype("f"), f"{USER}_qbias": bias}
    safetensors.numpy.save_file(tensors, tmp_path / "x")
    with pytest.raises(ValueError, match=r"weight_qscale' is F32\[9, 1\]"):
        load(tmp_path / "x", ["user"])
    for parts, format, message in [
        ((codes, scale.astype("f"), bias), "int8", r"scales and biases \['float32"),
        ((codes, None, None), "int8", "scales and biases None"),
        ((codes, scale, bias), "float16", "but float16 has None"),
        ((codes, scale, bias), "int4", r"in int4 are uint8\[9, 16\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            je.QuantizedTables.from_fbgemm([SPECS["user"]], {"user": parts}, format)
