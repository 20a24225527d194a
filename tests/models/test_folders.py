"""Reading and writing the folders of transformers, in all the forms that they come in."""

import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import singa_lite
from singa_lite import dtypes, layer, models
from singa_lite.errors import ArgumentError, CheckpointError, StateError
from singa_lite.layer import slabs
from tests.checks import assert_close
from tests.models import tiny
from tests.models.tiny import CASES, IDS, MASK


def written(folder, name, edit=None, **changes):
    """A stored case, whose arrays go through `edit`."""
    tiny.write(folder, tiny.stored(name), **changes)
    if edit:
        arrays = edit(tiny.arrays(tiny.stored(name)["shapes"]))
        safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    return folder


def renaming(*pairs):
    def edit(arrays):
        for old, new in pairs:
            arrays = {name.replace(old, new): x for name, x in arrays.items()}
        return arrays

    return edit


def shard(folder):
    arrays = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(arrays)}
    for file in set(files.values()):
        safetensors.numpy.save_file(
            {n: arrays[n] for n in arrays if files[n] == file}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def check_output(name, folder):
    output = CASES[name].ours.from_pretrained(folder)(*CASES[name].inputs.values())
    assert_close(output[0], np.array(tiny.stored(name)["output"], "f")[0], 1e-4)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_shards_load(tmp_path):
    check_output("gpt2", shard(written(tmp_path, "gpt2")))


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("gpt2", renaming(("transformer.", ""))),
        ("llama", renaming(("model.embed_tokens", "lm_head"))),
        ("llama", lambda x: x | {"lm_head.weight": x["model.embed_tokens.weight"].copy()}),
        ("t5", renaming(("shared", "decoder.embed_tokens"))),
        ("bert", lambda arrays: {f"bert.{name}": x for name, x in arrays.items()}),
        ("bert masked", renaming(("Norm.weight", "Norm.gamma"), ("Norm.bias", "Norm.beta"))),
    ],
)
def test_other_spellings_load(name, edit, tmp_path):
    check_output(name, written(tmp_path, name, edit))


def test_older_settings_mean_the_same(tmp_path):
    scaling = {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 3.0}}
    name = "llama with biases"
    check_output(name, written(tmp_path, name, rope_parameters=None, **scaling))
    check_output("qwen2", written(tmp_path, "qwen2", layer_types=None))
    older = {"tie_word_embeddings": False, "scale_decoder_outputs": None}
    check_output("flan", written(tmp_path, "flan", **older))


@pytest.mark.parametrize(("name", "half"), [("llama", "bfloat16"), ("vit", "float16")])
def test_half_precision_is_widened_or_kept(name, half, tmp_path):
    half, case = getattr(dtypes, half), CASES[name]
    written(tmp_path, name, lambda arrays: {n: x.astype(half) for n, x in arrays.items()})
    wide, kept = (case.ours.from_pretrained(tmp_path, dtype=d) for d in (dtypes.float32, half))
    assert {x.dtype for x in wide.get_states().values()} == {dtypes.float32}
    assert {x.dtype for x in kept.get_states().values()} == {half}
    assert_close(kept(*case.inputs.values()), wide(*case.inputs.values()))
    kept.save_pretrained(tmp_path / "again")
    folders = tmp_path, tmp_path / "again"
    first, again = (safetensors.numpy.load_file(f / "model.safetensors") for f in folders)
    assert all(again[n].tobytes() == x.tobytes() for n, x in first.items())
    assert json.loads((tmp_path / "again/config.json").read_text())["dtype"] == half.name


def test_large_arrays_load_in_bands_and_share_slabs(tmp_path, monkeypatch):
    monkeypatch.setattr(models.repository, "_BAND_ELEMENTS", 100)
    monkeypatch.setattr(slabs, "_SLAB_BYTES", 4000)
    monkeypatch.setattr(slabs, "_SIZES_IN_SLABS", range(2000))
    for name in "gpt2", "vit", "flan":
        check_output(name, written(tmp_path, name))


def test_loading_draws_nothing(tmp_path):
    singa_lite.seed(0)
    first = singa_lite.initializer.normal((3,))
    singa_lite.seed(0)
    for name in "whisper", "vit", "bert masked":
        CASES[name].ours.from_pretrained(written(tmp_path, name))
    assert_close(singa_lite.initializer.normal((3,)), first)


PEAK = """
import re, sys, pathlib, ml_dtypes
from singa_lite import models
def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
before = kilobytes("VmRSS")
net = models.Llama.from_pretrained(sys.argv[1])
print((kilobytes("VmHWM") - before) * 1024 / sum(4 * x.size for x in net.get_states().values()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_loading_takes_little_more_memory_than_the_weights(tmp_path):
    with singa_lite.initializer.skipped():
        models.Llama(32000, 256, 1, 4, 4, 512, tied=False).save_pretrained(tmp_path)
    command = [sys.executable, "-c", PEAK, shard(tmp_path)]
    assert 0.9 < float(subprocess.check_output(command)) < 1.2


@pytest.mark.parametrize(
    ("name", "changes", "word"),
    [
        ("llama", {"model_type": "gemma"}, "model_type must be 'llama' or"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type.*'dynamic'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"intermediate_size": 20}, r"gate_proj.weight must be \(20, 16\), but it is"),
        ("llama", {"tie_word_embeddings": False}, r"lack 1 arrays.*lm_head\.weight"),
        ("llama", {"num_key_value_heads": 3}, "configuration is wrong"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("t5", {"feed_forward_proj": "gated-tanh"}, "feed_forward_proj"),
        ("t5", {"dense_act_fn": "gelu"}, "dense_act_fn"),
        ("whisper", {"scale_embedding": True}, "scale_embedding"),
        ("vit", {"patch_size": [4, 2]}, "patch_size"),
        ("bert", {"model_type": "gpt2"}, "model_type must be 'bert', not 'gpt2'"),
        ("roberta texts", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert masked", {"is_decoder": True}, "is_decoder"),
    ],
)
def test_a_setting_that_would_be_computed_wrongly_is_named(name, changes, word, tmp_path):
    with pytest.raises(CheckpointError, match=word):
        CASES[name].ours.from_pretrained(written(tmp_path, name, **changes))


def test_damaged_folders_are_refused(tmp_path):
    def check(error, message):
        with pytest.raises(error, match=message):
            models.GPT2.from_pretrained(tmp_path)

    check(FileNotFoundError, r"must be a folder with config\.json")
    written(tmp_path, "gpt2", lambda arrays: {n: x.astype(np.int8) for n, x in arrays.items()})
    check(CheckpointError, "must hold floats, not int8")
    (shard(tmp_path) / "model-1.safetensors").write_bytes(b"cut")
    check(CheckpointError, r"Cannot load .*model-1\.safetensors")
    (tmp_path / "model-1.safetensors").unlink()
    check(FileNotFoundError, r"model-1\.safetensors")
    for index in {"weight_map": {"a": "../other.safetensors"}}, {"weight_map": []}:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        check(CheckpointError, r"index\.json")
    (tmp_path / "config.json").write_text("{")
    check(CheckpointError, r"Cannot load .*config\.json")


def test_a_new_head_keeps_the_rest(tmp_path):
    with pytest.raises(CheckpointError, match="Give num_classes"):
        models.SequenceClassifier.from_pretrained(written(tmp_path, "distilbert masked"))
    net = models.SequenceClassifier.from_pretrained(tmp_path, 5)
    assert_close(net.encoder(IDS, MASK), models.DistilBERT.from_pretrained(tmp_path)(IDS, MASK))
    assert net.pooler.W.numpy().std() > 0.01 and net.head.W.numpy().std() > 0.01
    assert models.QuestionAnswerer.from_pretrained(tmp_path, new_head=True).head.W.numpy().any()

    old = models.SequenceClassifier.from_pretrained(written(tmp_path, "bert regression"))
    net = models.SequenceClassifier.from_pretrained(tmp_path, 2)
    assert_close(net.pooler.W, old.pooler.W)
    net.classes = ["no", "yes"]
    net.save_pretrained(tmp_path)
    assert models.SequenceClassifier.from_pretrained(tmp_path).classes == ["no", "yes"]
    with pytest.raises(ArgumentError, match="Give 2 names"):
        net.classes = ["maybe"]


def test_saving_carries_the_tokenizer_and_replaces_only_the_model(tmp_path):
    shard(written(tmp_path, "llama"))
    (tmp_path / "tokenizer.json").write_text("words")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    net = pickle.loads(pickle.dumps(copy.deepcopy(models.Llama.from_pretrained(tmp_path))))
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "notes.txt").write_text("mine")
    net.generation_config["top_k"] = 5
    net.save_pretrained(tmp_path)
    files = contents(tmp_path)
    assert (files.pop("tokenizer.json"), files.pop("notes.txt")) == (b"words", b"mine")
    assert json.loads(files.pop("generation_config.json")) == {"eos_token_id": [3, 4], "top_k": 5}
    assert set(files) == {"config.json", "model.safetensors"}
    check_output("llama", tmp_path)


def test_a_failed_save_loses_nothing(tmp_path, monkeypatch):
    def fill_the_disk(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = contents(shard(written(tmp_path, "llama")))
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        models.GPT2(5, 4, 1, 1).save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_a_model_that_transformers_could_not_load_is_not_saved(tmp_path):
    adapted, cut = (models.Llama.from_pretrained(written(tmp_path, "llama")) for _ in range(2))
    assert layer.add_lora(adapted, "*.1.self_attn.q_proj") == ["blocks.1.attention.query.W"]
    cut.blocks = cut.blocks[:1]
    for net in adapted, cut:
        with pytest.raises(StateError, match="no longer fits its config"):
            net.save_pretrained(tmp_path / "new")
    with pytest.raises(StateError, match="no architecture"):
        models.Llama(5, 4, 2, 1, 1, 4, window=[2, 3]).save_pretrained(tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["llama", "t5", "roberta masked"])
def test_a_head_that_merging_has_untied_is_saved(name, tmp_path):
    net, inputs = CASES[name].ours.from_pretrained(written(tmp_path, name)), CASES[name].inputs
    layer.add_lora(net, "head")
    singa_lite.initializer.normal(net.head.adapters["W"].B)
    want = net(*inputs.values())
    layer.merge_lora(net)
    net.save_pretrained(tmp_path)
    assert_close(type(net).from_pretrained(tmp_path)(*inputs.values()), want)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_table_that_merging_has_parted_from_its_head_is_saved(is_quantized, tmp_path):
    net = models.Llama(11, 16, 1, 2, 1, 8, 8)
    if is_quantized:
        layer.quantize(net, "int4", only="tokens")
    layer.add_lora(net, "tokens")
    singa_lite.initializer.normal(net.tokens.adapters["W"].A)
    layer.merge_lora(net)
    net.save_pretrained(tmp_path)
    net.save_states(tmp_path / "net.ckpt")
    (restored := models.Llama(11, 16, 1, 2, 1, 8, 8)).load_states(tmp_path / "net.ckpt")
    for again in models.Llama.from_pretrained(tmp_path), restored:
        assert_close(np.asarray(again.tokens.W), net.tokens.W)
        assert_close(np.asarray(again.head.W), np.asarray(net.head.W))


def test_quantized_weights_are_saved_as_their_floats(tmp_path):
    net = models.Llama.from_pretrained(written(tmp_path, "llama"))
    layer.quantize(net, "int4", block_size=16)
    net.save_pretrained(tmp_path)
    again = models.Llama.from_pretrained(tmp_path)
    assert_close(again.blocks[0].attention.query.W, np.asarray(net.blocks[0].attention.query.W))
    assert_close(again.head.W, np.asarray(net.tokens.W).T)
