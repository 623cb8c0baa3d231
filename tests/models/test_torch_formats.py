import json
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from pipeline import GraphBuilder, RequestError, read_model
from pipeline.sources.python import PythonSource
from tests.makers import bert_folder, mlp

X = np.random.default_rng(0).standard_normal((5, 4), dtype=np.float32)
SHAPES = {"shapes": {"input": [1, 4]}}


def save_pt2(module, path):
    program = torch.export.export(module, (torch.ones(2, 4),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.export.save(program, path)


SAVERS = {
    "pt2": save_pt2,
    "torchscript": lambda module, path: torch.jit.script(module).save(path),
    "pickle": torch.save,
}


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("engine", ["torch", "onnxruntime"])
@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.slow
def test_each_format_gives_the_modules_answer(kind, engine):
    module = mlp()
    SAVERS[kind](module, "net.pt2")
    builder = GraphBuilder(engine).use_cpu().with_config({**SHAPES, "trust": kind == "pickle"})
    with builder.build_from_buffer([Path("net.pt2").read_bytes()]) as graph:
        np.testing.assert_allclose(graph.run({"input": X})["output"], module(torch.from_numpy(X)).detach(), atol=1e-5)


@pytest.mark.parametrize("engine", ["torch", "onnxruntime"])
def test_a_transformers_folder_with_padding(bert, engine):
    ids = np.random.default_rng(0).integers(5, 60, (6, 40))
    feeds = {"input_ids": ids, "attention_mask": np.tril(np.ones_like(ids), 3), "token_type_ids": ids % 2}
    expected = transformers.BertModel.from_pretrained(bert)(**{k: torch.from_numpy(v) for k, v in feeds.items()})
    with GraphBuilder(engine).use_cpu().build_from_files([bert]) as graph:
        assert [spec.name for spec in graph.outputs] == ["last_hidden_state", "pooler_output"]
        np.testing.assert_allclose(graph.run(feeds)["last_hidden_state"], expected[0].detach(), atol=1e-4)


def test_a_half_precision_checkpoint_runs_as_fp32(bert):
    transformers.BertModel.from_pretrained(bert).half().save_pretrained("half")
    assert GraphBuilder("torch").use_cpu().build_from_files("half").outputs[0].dtype == "float32"


def edited_copy(bert, **settings):
    config = shutil.copytree(bert, Path("edited")) / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), **settings}))
    return config.parent


def test_a_missing_head_is_not_made_up(bert):
    with pytest.raises(RequestError, match=r"missing weights.*classifier"):
        read_model(edited_copy(bert, architectures=["BertForSequenceClassification"]))


def test_a_missing_pooler_is_dropped(tmp_path):
    folder = edited_copy(bert_folder(tmp_path / "mlm", "BertForMaskedLM"), architectures=["BertModel"])
    assert [spec.name for spec in GraphBuilder("torch").build_from_files(folder).outputs] == ["last_hidden_state"]


def test_truncated_and_absent_weights(bert):
    weights = edited_copy(bert) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(RequestError, match=r"model.safetensors is truncated"):
        read_model("edited")
    weights.unlink()
    with pytest.raises(RequestError, match="weights are missing"):
        read_model("edited")


def test_a_checkpoints_own_code_needs_trust(bert, monkeypatch, tmp_path):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = edited_copy(bert, auto_map={"AutoModel": "own.Own"}, architectures=["Own"])
    (folder / "own.py").write_text("import transformers\nopen('ran', 'w')\nclass Own(transformers.BertModel): ...\n")
    with pytest.raises(RequestError, match=r"model.trust=true"):
        read_model(folder)
    assert not Path("ran").exists()
    assert read_model(folder, trust=True).inputs[0].name == "input_ids"
    assert Path("ran").exists()


def test_a_full_pickle_needs_trust():
    torch.save(Payload(), "net.pt")
    for load in (lambda: read_model("net.pt"), PythonSource(factory="tests.makers.mlp", weights="net.pt").load):
        with pytest.raises(RequestError, match=r"model.trust=true"):
            load()
    assert not Path("ran").exists()


@pytest.mark.parametrize("hiding_place", ["sample_inputs/model.pt", "model_weights_config.json", "models/model.json"])
def test_code_inside_a_pt2_needs_trust(hiding_place):
    save_pt2(mlp(), "clean.pt2")
    torch.save(Payload(), "payload")
    with zipfile.ZipFile("clean.pt2") as clean, zipfile.ZipFile("net.pt2", "w") as altered:
        for name in clean.namelist():
            content = clean.read(name)
            if name.endswith(hiding_place):
                content = content.replace(b'"use_pickle": false', b'"use_pickle": true')
                content = content.replace(b'"expr_str": "', b"\"expr_str\": \"open('ran','w') and ")
                content = Path("payload").read_bytes() if name.endswith(".pt") else content
            altered.writestr(name, content)
    with pytest.raises(RequestError, match=r"model.trust=true"):
        read_model("net.pt2")
    assert not Path("ran").exists()


@pytest.mark.parametrize("save", [save_file, torch.save, lambda state, path: torch.save({"state_dict": state}, path)])
def test_a_factory_takes_its_weights(save):
    module = mlp(width=6)
    save(module.state_dict(), "weights.safetensors" if save is save_file else "weights.pt")
    model = PythonSource(factory="tests.makers.mlp", kwargs={"width": 6}, weights=next(Path().glob("weights*"))).load()
    with GraphBuilder("torch").use_cpu().build(model).open() as graph:
        np.testing.assert_allclose(graph.run({"input": X})["output"], module(torch.from_numpy(X)).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": "partial.pt"}, "Missing weights: 2.bias"),
        ({"weights": "partial.pt", "kwargs": {"width": 2}}, "size mismatch"),
        ({"kwargs": {"widht": 2}}, "widht"),
        ({"factory": "tests.makers.nothing"}, "Cannot import model.factory"),
        ({"factory": "builtins.dict"}, "returned a dict"),
    ],
)
def test_a_wrong_factory_fails_the_load(settings, message):
    torch.save({name: value for name, value in mlp().state_dict().items() if name != "2.bias"}, "partial.pt")
    with pytest.raises(RequestError, match=message):
        PythonSource(**{"factory": "tests.makers.mlp", **settings}).load()


def test_a_factorys_digest_follows_what_it_made():
    def digest(**settings):
        return PythonSource(factory="tests.makers.mlp", **settings).load().sha256

    assert digest() == digest()
    assert len({digest(), digest(seed=1), digest(kwargs={"gain": 2.0})}) == 3


class Configured(torch.nn.Module):
    def __init__(self, place):
        super().__init__()
        scale = json.loads(Path("scale.json").read_text())
        forms = {
            "dict": {"a": [scale]},
            "array": np.array([scale]),
            "object": SimpleNamespace(a=scale),
            "closure": lambda: scale,
        }
        self._held = forms[place]

    def forward(self, x):
        return x


@pytest.mark.parametrize("place", ["dict", "array", "object", "closure"])
def test_a_factorys_digest_sees_settings_wherever_they_are_kept(place):
    def digest(scale):
        Path("scale.json").write_text(str(scale))
        return PythonSource(factory=f"{__name__}.Configured", kwargs={"place": place}).load().sha256

    assert digest(2) == digest(2) != digest(3)
