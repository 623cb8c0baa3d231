"""`reproduce` and `compare` on runs of speech."""

import json

import pytest

import pipeline
from pipeline.records.answers import keep_answers
from pipeline.replay.agreement import on_outputs
from tests.makers import records, stored_run, write
from tests.voices import voice_file
from tests.whispers import sound, wav_file

SENTENCE = "Printing, in the only sense with which we are at present concerned, differs from most of the arts."
TABLE = "audio,text\na.wav,some words\n"
BRIEF = ["threads=1", "device=cpu", "tracking=none", "stages.build.reference=false"]


def verdict(task, before, after, precision="fp32"):
    runs = [stored_run(name, [1]) for name in ("old", "new")]
    for run, answers in zip(runs, (before, after), strict=True):
        run.task["name"], run.engine["precision"] = task, precision
        keep_answers(run, {name: [[value] for value in values] for name, values in answers.items()})
    return on_outputs(*runs)["verdict"]


@pytest.mark.parametrize(
    ("after", "precision", "expected"),
    [
        ([SENTENCE], "fp32", "identical"),
        ([SENTENCE.replace(",", "")], "int8", "agree"),
        ([SENTENCE.replace(",", "")], "fp32", "differ"),
        ([SENTENCE[:50]], "int8", "differ"),
        ([SENTENCE, SENTENCE], "int8", "differ"),
    ],
)
def test_transcripts_are_judged_as_the_gate_would(after, precision, expected):
    assert verdict("transcribe", {"prediction": [SENTENCE]}, {"prediction": after}, precision) == expected


@pytest.mark.parametrize(
    ("path", "seconds", "expected"),
    [("b/1-aa.wav", 2, "agree"), ("b/1-bb.wav", 2, "unknown"), ("b/1-bb.wav", 3, "differ")],
)
def test_audio_is_judged_by_its_digest_and_length(path, seconds, expected):
    before = {"audio": ["a/1-aa.wav"], "duration_s": [2]}
    assert verdict("speak", before, {"audio": [path], "duration_s": [seconds]}) == expected


@pytest.mark.slow
def test_spoken_files_are_reproduced(command):
    voice = ["model=files", f"model.path={voice_file('voice')}", f"data.path={write('lines.txt', 'some words')}"]
    old = pipeline.run([*voice, *BRIEF, "job=predict", "job.output=spoken/lines.csv"])
    assert "Outputs agree" in command("reproduce", old.folder, "tracking=none").stdout
    assert "other lengths" in command("reproduce", old.folder, "tracking=none", "task.speed=2", expect=1).stdout


@pytest.mark.slow
@pytest.mark.thorough
def test_a_changed_recording_is_not_taken_for_the_old_one(command, whisper):
    wav_file("a.wav", sound(0))
    data = [f"data.path={write('rows.csv', TABLE)}", "data.label=text", "job.repeats=1", "job.duration_s=0"]
    sweep = ["-m", "model=files", f"model.path={whisper}", "engine=onnxruntime", *data, *BRIEF, "sweep.resume=true"]
    command(*sweep)
    assert "already done" in command(*sweep).stderr
    wav_file("a.wav", sound(1))
    (old,) = records()
    assert "A recording that" in command("reproduce", old.folder, "tracking=none", expect=2).stderr
    assert "already done" not in command(*sweep).stderr


@pytest.mark.slow
@pytest.mark.thorough
def test_a_benchmark_of_clips_is_reproduced_and_compared(command, whisper):
    for number in range(3):
        wav_file(write(f"clips/{number}.wav", ""), sound(number))
    model = ["model=files", f"model.path={whisper}", "data.path=clips", "engine=onnxruntime"]
    old = pipeline.run([*model, *BRIEF, "job.repeats=2", "job.duration_s=0"])
    assert "Outputs are identical" in command("reproduce", old.folder, "tracking=none", "batch_size=2").stdout
    (new,) = (run for run in records() if run.id != old.id)
    done = command("compare", old.folder, new.folder, "--live", "--budget=0", "--json", "--threshold=1000%")
    assert json.loads(done.stdout)["cases"][0]["metric"] == "audio_s_per_s"
    paced = [run for run in records() if run.sweep_id]
    assert [run.metrics.audio_s / run.metrics.rows for run in paced] == [2, 2]
