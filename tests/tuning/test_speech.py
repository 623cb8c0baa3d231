from pathlib import Path

import pytest

import pipeline
from tests.makers import records, write
from tests.tuning.test_tune import SHORT, printed_commands
from tests.voices import voice_file
from tests.whispers import sound, wav_file


@pytest.fixture
def clips(whisper):
    for number, seconds in enumerate([1, 2.5]):
        wav_file(write(f"clips/{number}.wav", ""), sound(number, seconds))
    space = ["engine=onnxruntime", "precision=fp32", "batch_size=2", "stages.build.reference=false"]
    return ["model=files", f"model.path={whisper}", "data.path=clips", *SHORT, *space]


def searched():
    return [run for run in records() if run.config.tracking.tags.get("tune_phase") == "search"]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_shorter_encoder_input_that_passes_is_in_best_yaml(command, clips):
    done = command("tune", *clips, "parity.max_cer=1000", "tracking=none")
    (trial,), (best,) = searched(), Path("outputs").glob("*/best.yaml")
    assert 2.5 < trial.engine.encoder_s < 30 and "Best audio_s_per_s" in done.stdout
    assert (
        pipeline.run(["job=predict", "tracking=none"], best.parent, "best").engine.encoder_s == trial.engine.encoder_s
    )


@pytest.mark.slow
@pytest.mark.thorough
def test_a_longer_encoder_input_is_tried_where_the_gate_refuses_a_shorter_one(command):
    calls = Path(__file__).parents[2] / "docs/examples/calls"
    space = ["engine=onnxruntime", "precision=fp32", "batch_size=2", "tune.budget_s=600"]
    done = command(
        "tune", "model=whisper_tiny", f"data.path={calls}", *SHORT, *space, "parity.max_cer=0", "tune.register=ears"
    )
    *shorter, passed = searched()
    assert shorter and all("differs from its source" in run.error.message for run in shorter)
    assert passed.status == "finished" and all(run.config.task.encoder_s < passed.engine.encoder_s for run in shorter)
    for arguments in printed_commands(done)[1:]:
        command(*arguments, "job=predict", f"data.path={calls}")
    assert len({run.data.output_sha256 for run in records() if "output" in run.data}) == 1


@pytest.mark.slow
@pytest.mark.thorough
def test_a_voice_is_tuned_and_registered(command):
    done = command("tune", "model=files", f"model.path={voice_file('voice')}", *SHORT, "tune.register=voice")
    assert {run.config.batch_size for run in searched()} == {1}
    command(*printed_commands(done)[-1], "job=predict", f"data.path={write('lines.txt', 'a word')}", "job.output=o.csv")
    assert len(list(Path().glob("o_*/*.wav"))) == 1


@pytest.mark.slow
def test_an_option_that_does_not_decide_the_build_is_not_searched(command):
    voice = ["model=files", f"model.path={voice_file('voice')}", "tracking=none"]
    assert "does not search over task.speed" in command("tune", *voice, "task.speed=1,2", expect=2).stderr
