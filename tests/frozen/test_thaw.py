import json
import socket
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from pipeline.errors import RequestError, RunError, UnavailableError, UnsupportedError
from pipeline.export.thaw import opened, thaw
from pipeline.frozen.stored import StoredBuild
from pipeline.tasks.tensors import Tensors
from tests.ctc_models import ctc_folder
from tests.frozen_builds import edited, frozen, resealed
from tests.makers import WEIGHT, affine_onnx, bert_folder, save_onnx, write
from tests.task_cases import clip, picture, saved_rows
from tests.voices import voice_file

FOLDER = Path("frozen")
TORCH = "engine=torch"


def scale_weights(file, name, factor):
    from safetensors.numpy import load_file, save_file

    weights = load_file(file)
    save_file(weights | {name: weights[name] * np.float32(factor)}, file, {"format": "pt"})
    resealed(FOLDER)


@pytest.mark.parametrize("batch", ["N", 2])
def test_a_benchmarks_build_takes_any_number_of_rows(batch):
    said = frozen(affine_onnx(Path("net.onnx"), batch, external=True), "batch_size=2")
    assert said.inputs == pa.schema({"x": pa.list_(pa.float32())}) and said.outputs.names == ["y"]
    with thaw(FOLDER, streams=3) as predictor:
        for count in (1, 5):
            rows = np.arange(count * 4, dtype=np.float32).reshape(count, 4)
            assert np.allclose(predictor.predict({"x": rows})["y"].to_pylist(), rows @ WEIGHT)


def test_the_columns_are_the_datas_and_the_rows_are_not(net):
    data = write("in.csv", "a,b,c,d,truth\n7701,7702,7703,7704,1\n")
    said = frozen(net, f"data.path={data}", "data.inputs.x=[d,c,b,a]", "data.label=truth")
    assert said.inputs.names == ["d", "c", "b", "a"] and np.abs(said.example["a"]).max() < 10
    with thaw(FOLDER) as predictor:
        found = predictor.predict({"a": [1.0], "b": [0.0], "c": [0.0], "d": [0.0]})
    assert np.allclose(found["y"].to_pylist(), WEIGHT[3:])


@pytest.mark.parametrize("name", ["build/net.onnx", "build.json", "example.arrow"])
def test_a_damaged_or_missing_file_is_named(net, name):
    frozen(net)
    content = bytearray((file := FOLDER / name).read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)
    with pytest.raises(RequestError, match=f"{name} is damaged.*Copy the whole folder again"):
        thaw(FOLDER)
    file.unlink()
    with pytest.raises(RequestError, match=f"{name}: No such file"):
        thaw(FOLDER)


def test_a_manifest_that_is_newer_or_no_manifest_is_refused(net):
    frozen(net)
    write(file := FOLDER / "frozen.json", json.dumps(json.loads(file.read_text()) | {"format": 2}))
    with pytest.raises(UnsupportedError, match=r"has format 2.*Upgrade"):
        thaw(FOLDER)
    for text in ("", "[]", "{}", '{"format": "1"}', '{"format": 1, "files": {"../net.onnx": 0}}', "[" * 100_000):
        write(file, text)
        with pytest.raises(RequestError, match=r"frozen\.json is damaged"):
            thaw(FOLDER)


def test_the_file_can_name_no_code_and_no_other_place(net):
    frozen(net)
    whole = (FOLDER / "build.json").read_text()
    edited(FOLDER, lambda said: said["build"]["model"].update(trust=True, factory={"$": "Factory", "path": "a.b"}))
    model = StoredBuild.read(FOLDER).build.model
    assert not model.trust and model.factory.path.startswith("pipeline.")
    for change in (
        lambda said: said.update(seed={"$": "pathlib.Path"}),
        lambda said: said.update(task="../engine/torch"),
        lambda said: said["engine"].update(name="pathlib.Path"),
        lambda said: said["engine"].update(options={"optimized_model_filepath": "mine.txt"}),
        lambda said: said["engine"].update(providers=[["CPUExecutionProvider", {"cache_dir": "mine"}]]),
        lambda said: said["build"]["model"]["path"].update(value=str(net)),
        lambda said: said["build"]["model"]["path"].update(value="../net.onnx"),
    ):
        write(FOLDER / "build.json", whole)
        edited(FOLDER, change)
        with pytest.raises(RequestError, match=r"build\.json is damaged"):
            thaw(FOLDER)


def test_a_missing_device_is_refused(net):
    frozen(net)
    edited(FOLDER, lambda said: said["build"]["target"]["device"].update(type="cuda", index=99))
    with pytest.raises(UnavailableError, match=r"(?s)exported for onnxruntime at fp32 on cuda:99.*export a run"):
        thaw(FOLDER)


@pytest.mark.parametrize(("factor", "passes"), [(1.00001, True), (1.01, False)])
def test_answers_may_move_only_as_rounding_does(net, factor, passes):
    frozen(net)
    affine_onnx(FOLDER / "build/net.onnx", weight=WEIGHT * np.float32(factor))
    edited(FOLDER, lambda said: said["machine"].update(onnxruntime="1.0"))
    if passes:
        thaw(FOLDER).close()
    else:
        with pytest.raises(RunError, match=r"other answers.*error is 0\.01.*onnxruntime was 1\.0, and is"):
            thaw(FOLDER)


def test_a_lower_precision_may_move_further(net):
    frozen(net, "precision=int8")
    stored = StoredBuild.read(FOLDER.absolute())
    opened(replace(stored, answers=[{"y": row["y"] * 1.05} for row in stored.answers])).close()
    with pytest.raises(RunError, match="other answers"):
        opened(replace(stored, answers=[{"y": row["y"] * 2} for row in stored.answers]))


class OwnTask(Tensors):
    pass


def test_a_users_task_is_refused(net):
    with pytest.raises(UnsupportedError, match=r"The task .*OwnTask is your own code"):
        frozen(net, "task=tensors", "task._target_=tests.frozen.test_thaw.OwnTask")


def test_an_output_that_is_drawn_at_random_is_not_compared():
    graph = "net (float[N,4] x) => (float[N,4] y, float[N,4] z) { y = RandomNormalLike(x) z = Neg(x) }"
    frozen(save_onnx(Path("net.onnx"), graph))
    assert list(json.loads((FOLDER / "build.json").read_text())["answers"][0]) == ["z"]
    thaw(FOLDER).close()


def test_a_voice_is_checked_on_another_machine():
    frozen(voice_file("voice"), "task=speak")
    edited(FOLDER, lambda said: said["machine"].update(cpu="Another"))
    thaw(FOLDER).close()
    edited(FOLDER, lambda said: said["options"].update(speed=0.5))
    with pytest.raises(RunError, match=r"other answers.*cpu was Another"):
        thaw(FOLDER)


@pytest.mark.slow
def test_sampling_passes_on_another_machine_and_other_weights_do_not(llama):
    frozen(llama, TORCH, "task.temperature=5", "task.max_new_tokens=3")
    edited(FOLDER, lambda said: (said["machine"].update(cpu="Another"), said.update(seed=7)))
    thaw(FOLDER).close()
    scale_weights(FOLDER / "model/model.safetensors", "lm_head.weight", 1.2)
    with pytest.raises(RunError, match="other answers"):
        thaw(FOLDER)


@pytest.mark.slow
def test_other_transcripts_are_refused():
    frozen(ctc_folder(Path("ctc")), TORCH)
    edited(FOLDER, lambda said: said["machine"].update(cpu="Another"))
    thaw(FOLDER).close()
    scale_weights(FOLDER / "model/model.safetensors", "lm_head.weight", -1)
    with pytest.raises(RunError, match="character error rate"):
        thaw(FOLDER)


@pytest.mark.slow
def test_a_json_schema_and_chat_messages_travel(llama):
    schema = write("mine.json", json.dumps({"enum": ["yes"]}))
    data = saved_rows([{"messages": [{"role": "user", "content": "my secret"}]}])
    said = frozen(llama, TORCH, f"task.json_schema={schema}", f"data.path={data}")
    schema.unlink()
    assert "llguidance" in said.packages and "secret" not in str(said.example.to_pylist())
    with thaw(FOLDER) as predictor:
        assert predictor.predict(said.example)["prediction"].to_pylist() == ['"yes"'] * 3


@pytest.mark.slow
def test_pickled_weights_are_stored_as_safetensors():
    import torch
    from safetensors.torch import load_file

    weights = bert_folder(Path("bert")) / "model.safetensors"
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    frozen(Path("bert"), TORCH)
    assert (FOLDER / "model/model.safetensors").is_file() and not any(FOLDER.rglob("*.bin"))


@pytest.mark.slow
def test_a_factory_is_exported_only_where_none_of_its_code_is_needed():
    factory = ["model.factory=tests.makers.mlp", "data.shapes.input=[1,4]"]
    with pytest.raises(UnsupportedError, match=r"runs as Python code.*engine=onnxruntime"):
        frozen("python", TORCH, *factory)
    frozen("python", "engine=onnxruntime", *factory)
    assert "Factory" not in (FOLDER / "build.json").read_text()
    assert frozen("tiny", TORCH, to="ours").task == "embed"


class TestBytesOnly:
    @pytest.fixture
    def listener(self):
        """The URL of a port, which nothing may connect to."""
        with socket.create_server(("127.0.0.1", 0)) as server:
            server.setblocking(False)
            yield f"http://127.0.0.1:{server.getsockname()[1]}/file"
            with pytest.raises(BlockingIOError):
                server.accept()

    def assert_refused(self, column, file, url):
        path = str(Path(file).absolute())
        with thaw(FOLDER) as predictor:
            expected = predictor.predict([path])["prediction"]
        with thaw(FOLDER, files_as_bytes=True) as predictor:
            for cell in (Path(file).read_bytes(), {"bytes": Path(file).read_bytes(), "path": url}):
                assert predictor.predict({column: [cell]})["prediction"] == expected
            for name in (path, file, f"file://{path}", url):
                for cells in (
                    [name],
                    [{"path": name}],
                    [{"bytes": None, "path": name}],
                    pa.array([name]).dictionary_encode(),
                ):
                    with pytest.raises(RequestError, match="must hold a file's bytes"):
                        predictor.predict({column: cells})

    def test_images(self, resnet, listener):
        frozen(resnet, TORCH)
        self.assert_refused("image", picture(0), listener)

    @pytest.mark.slow
    def test_audio_and_playlists(self, listener):
        frozen(ctc_folder(Path("ctc")), TORCH)
        self.assert_refused("audio", file := clip(0), listener)
        with thaw(FOLDER, files_as_bytes=True) as predictor:
            for name in (file, Path(file).absolute(), listener):
                hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{name}\n#EXT-X-ENDLIST\n"
                for playlist in (hls, f"ffconcat version 1.0\nfile '{name}'\n", str(name)):
                    with pytest.raises(RequestError, match="is no whole WAV"):
                        predictor.predict([playlist.encode()])

    @pytest.mark.slow
    def test_an_image_in_a_message(self, llama, listener):
        frozen(llama, TORCH, "task.max_new_tokens=2")
        message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": listener}}]}
        with thaw(FOLDER, files_as_bytes=True) as predictor, pytest.raises(RequestError, match="it is not text"):
            predictor.predict([[message]])
