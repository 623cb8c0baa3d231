import csv
import errno
import json
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline import GraphBuilder, Predictor, RequestError, RunError
from pipeline.jobs.predict import checkpoints, output
from pipeline.jobs.predict.journal import Journal
from pipeline.predictor.opening import built_context
from pipeline.tasks.text import NATURAL_TEXTS
from tests.data.test_objects import s3  # noqa: F401 - a fixture
from tests.hosts import Host, needs_namespaces
from tests.jobs.ray.test_parts import in_parts
from tests.makers import BRIEF, predict, processes_in, records, start, wait_until, write
from tests.voices import RATE, real_voice, samples_in, voice_file

LINES = ["hello there.", "a", "../../up, and away", "hello there.", "the last of the five lines"]
EXAMPLES = Path(__file__).parents[2] / "docs/examples"


@pytest.fixture
def voice(tmp_path):
    write("lines.txt", "\n".join(LINES))
    return voice_file(tmp_path / "voice", speakers=2, speaker_id_map={"low": 1})


def spoken(voice, texts=LINES, **options):
    with GraphBuilder("piper").use_cpu().build_from_files(voice) as graph:
        return [graph.speak(text, **options).wav() for text in texts]


def contents(columns, folder="."):
    return [path and Path(folder, path).read_bytes() for path in columns["audio"]]


def test_each_row_gets_its_file(voice, caplog):
    options = ["task.speaker=low", "task.speed=2", "seed=3", "threads=2", "streams=2"]
    columns, record = predict(voice, "lines.txt", *options, output="spoken/=out.parquet")
    assert (record.task.name, record.engine.name) == ("speak", "piper")
    assert list(columns) == ["text", "audio", "duration_s"]
    assert contents(columns, "spoken") == spoken(voice, speaker=1, speed=2, seed=3)
    assert [path[:-17] for path in columns["audio"]] == [f"out_parquet_audio/00000{row}" for row in range(1, 6)]
    assert len(list(Path("spoken").rglob("*"))) == 2 + len(LINES)
    assert columns["duration_s"] == [len(samples_in(wav)) / RATE for wav in contents(columns, "spoken")]
    assert record.metrics.audio_s == pytest.approx(sum(columns["duration_s"])) and record.metrics.audio_s_per_s > 0
    assert record.metrics.phonemes_missing == 2 and caplog.text.count("Phonemes that the voice lacks") == 1


def test_bad_rows_get_no_file(voice):
    write("rows.jsonl", "\n".join(json.dumps({"text": text}) for text in ["a", " ", None, "?!", "a" * 20_001, "b"]))
    with pytest.raises(RequestError, match=r"Row 2 .*blank"):
        predict(voice, "rows.jsonl")
    assert not Path("out_parquet_audio").exists()
    columns, _ = predict(voice, "rows.jsonl", "job.on_error=skip")
    first, last = spoken(voice, "ab")
    assert contents(columns) == [first, None, None, None, None, last]
    for error, cause in zip(columns["error"][1:5], ["blank", "no value", "nothing", "20,000"], strict=True):
        assert cause in error


def test_wrong_requests_are_refused(voice):
    write("taken_csv_audio", "mine")
    for override, message in [
        ("task.speaker=2", "task.speaker cannot be 2"),
        ("task.speed=9", "task.speed cannot be"),
        ("job.output=out.npy", "names files"),
        ("job.output=taken.csv", "is a file"),
        ("engine=onnxruntime", "Use engine=piper"),
    ]:
        with pytest.raises(RequestError, match=message):
            predict(voice, "lines.txt", override)


def test_a_job_on_the_voice_s_tensors_stays_one(voice, caplog):
    """As before there was a task for voices."""
    np.savez("in.npz", input=[[1, 9, 2]] * 3, input_lengths=[3] * 3, scales=np.float32([0, 1, 0]), sid=[0] * 3)
    for task in ("auto", "tensors"):
        overrides = ["model=files", f"model.path={voice}", f"task={task}", "data.path=in.npz", "device=cpu"]
        context = built_context(overrides, None, "config")
        assert (context.task.name, context.model.sha256) == ("tensors", pipeline.read_model(voice).sha256)
    assert caplog.text.count("no text is spoken") == 1
    with GraphBuilder().use_cpu().build_from_files(voice) as graph:
        assert (graph.engine, len(graph.inputs)) == ("onnxruntime", 4)


@pytest.mark.parametrize("change", ["nothing", "deleted", "cut short", "seed", "settings"])
def test_saved_files_serve_only_the_same_job_and_only_whole(voice, monkeypatch, change):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "COMMIT_EVERY_S", 0)

        def fill_up(self, window, results, commit=Journal.commit):
            if len(list(self.folder.glob("*.arrow"))) == 3:
                raise OSError(errno.ENOSPC, "No space left on device")
            commit(self, window, results)

        patch.setattr(Journal, "commit", fill_up)
        with pytest.raises(RunError, match="No space left"):
            predict(voice, "lines.txt")
    (longest,) = Path().rglob("000005-*.wav")
    if change == "deleted":
        longest.unlink()
    elif change == "cut short":
        longest.write_bytes(longest.read_bytes()[:100])
    elif change == "settings":
        voice_file(voice.parent, speakers=2, inference={"length_scale": 2})
    columns, record = predict(voice, "lines.txt", f"seed={int(change == 'seed')}")
    assert record.metrics.rows_resumed == {"nothing": 3, "deleted": 2, "cut short": 2}.get(change, 0)
    assert contents(columns) == spoken(voice, seed=int(change == "seed"))
    assert len(list(Path().rglob("*.wav"))) == len(LINES)


def test_an_earlier_output_stays_whole_until_it_is_replaced(voice, monkeypatch, caplog):
    earlier, _ = predict(voice, "lines.txt")
    mine = [write("out_parquet_audio/000001.wav", "mine"), write(earlier["audio"][0], "edited")]
    Path("out.parquet").unlink()
    with pytest.raises(RequestError, match="has been changed"):
        predict(voice, "lines.txt", "job.overwrite=false")
    predict(voice, "lines.txt", "job.overwrite=false", "seed=1")
    assert "Files of an earlier job" in caplog.text and len(list(Path().rglob("*.wav"))) == 11

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        # The last step before the output appears, by when its files have.
        patch.setattr("pipeline.data.dataset.Dataset.is_beside", lambda *_: True)
        patch.setattr(output, "write_mark", mock.Mock(side_effect=InterruptedError))
        predict(voice, "lines.txt", "seed=2")
    assert contents(pq.read_table("out.parquet").to_pydict()) == spoken(voice, seed=1)
    columns, record = predict(voice, "lines.txt", "seed=2")
    assert record.metrics.rows_resumed == len(LINES) and contents(columns) == spoken(voice, seed=2)
    assert set(Path().rglob("*.wav")) == {*mine, *map(Path, columns["audio"])}
    assert [file.read_text() for file in mine] == ["mine", "edited"]


def test_a_worker_needs_none_of_our_files(voice, empty_cache):
    with in_parts(2, away=[voice.parent]):
        columns, _ = predict(voice, "lines.txt")
    assert contents(columns) == spoken(voice)


def test_a_predictor_gives_the_files_bytes(voice):
    with Predictor.open(["model=files", f"model.path={voice}", "device=cpu"]) as predictor:
        assert predictor.predict(LINES[::-1])["audio"].to_pylist() == spoken(voice)[::-1]
        assert predictor.predict(LINES[:1])["audio"].to_pylist() == spoken(voice)[:1]
        assert predictor.predict([]).column_names == ["text", "audio", "duration_s"]
    assert not list(Path().rglob("*.wav"))


@pytest.mark.slow
def test_an_output_in_an_object_store(voice, s3):  # noqa: F811
    s3.put_object(Bucket="data", Key="spoken/out_csv_audio/mine.wav", Body=b"mine")
    for seed in (0, 1):
        predict(voice, "lines.txt", "job.output=s3://data/spoken/out.csv", f"seed={seed}", output="unused.csv")
    keys = (entry["Key"] for entry in s3.list_objects_v2(Bucket="data", Prefix="spoken/")["Contents"])
    stored = {key[7:]: s3.get_object(Bucket="data", Key=key)["Body"].read() for key in keys if key[-1] != "/"}
    rows = csv.DictReader(stored.pop("out.csv").decode().splitlines())
    assert [stored.pop(row["audio"]) for row in rows] == spoken(voice, seed=1)
    assert stored == {"out_csv_audio/mine.wav": b"mine"}


@pytest.mark.slow
def test_a_benchmark_times_whole_rows(voice):
    record = pipeline.run(["model=files", f"model.path={voice}", "device=cpu", "tracking=none", *BRIEF])
    assert record.task.name == "speak" and record.metrics.audio_s_per_s > 0


@pytest.mark.slow
@pytest.mark.thorough
def test_the_preset_is_killed_and_resumed_with_no_job_output(command, tmp_path):
    # Equal rows would be spoken once, and the job would end with its first checkpoint.
    lines = [f"{number}. {line}" for number, line in enumerate((EXAMPLES / "lines.txt").read_text().splitlines() * 6)]
    write("lines.txt", "\n".join(lines))
    arguments = ["job=predict", "model=piper_ljspeech", "data.path=lines.txt", "threads=1", "tracking=none"]
    process = start(*arguments)
    wait_until(lambda: list(Path("outputs/.partial").rglob("*.arrow")), 300)
    process.kill()
    process.wait()
    wait_until(lambda: not processes_in(tmp_path))
    command(*arguments)
    (record,) = [record for record in records() if record.status == "finished"]
    assert 0 < record.metrics.rows_resumed < 24
    columns = pq.read_table(record.data.output).to_pydict()
    assert contents(columns, record.folder) == spoken(real_voice(), lines)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "is_punctuated"),
    [(600, False), *(pytest.param(6000, each, marks=pytest.mark.thorough) for each in (True, False))],
)
def test_whisper_hears_a_long_text_back(length, is_punctuated):
    text = " ".join(NATURAL_TEXTS.read_text().split() * 2)[:length].rpartition(" ")[0]
    write("long.txt", text if is_punctuated else re.sub(r"[^\w' ]", "", text.replace("-", " ")))
    predict("piper_ljspeech", "long.txt", "threads=1")
    options = ["data.label=text", "threads=1", "stages.build.reference=false"]
    columns, record = predict("whisper_tiny", "out.parquet", *options, output="heard.parquet")
    assert record.metrics.wer < 0.15
    assert text.split()[-1].strip(".?!,").lower() in columns["prediction"][0][-40:].lower()


@pytest.mark.slow
@pytest.mark.thorough
@needs_namespaces
def test_a_ray_node_with_no_shared_disk_gives_the_same_files():
    for file in (real := real_voice(), Path(f"{real}.json")):
        shutil.copy(file, file.name)
    job = ["model=files", f"model.path={real.name}", "job=predict", f"data.path={EXAMPLES / 'lines.txt'}", "device=cpu"]
    job += ["job.output=out.parquet", "job.executor=ray", "job.address=auto", "tracking=none"]
    with Host("head") as head, Host("second", [Path(os.environ["PIPELINE_CACHE"]).parent]) as second:
        head.link(second)
        head.start_ray(cores=0)
        second.start_ray(cores=1, head=head)
        head.pipeline(*job)
    columns = pq.read_table("out.parquet").to_pydict()
    assert [worker["host"] for worker in records()[0].workers] == ["second"]
    assert contents(columns) == spoken(real, columns["text"])
