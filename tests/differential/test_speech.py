"""Whisper on every engine, from files to columns, against transformers' own `generate`."""

import json
import shutil

import numpy as np
import pytest

from pipeline import Predictor
from pipeline.errors import RequestError, UnsupportedError
from tests.whispers import from_transformers, sound, wav_file, whisper_folder

#: whisper.cpp keeps its cache at half precision, which is enough to flip a token of this random model.
EXACT = ["torch", "onnxruntime", pytest.param("ctranslate2", marks=pytest.mark.slow)]
SECONDS = (12, 0.5, 30, 21, 6)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    paths = [str(folder / f"{seed}.wav") for seed in range(len(SECONDS))]
    return paths, [wav_file(path, sound(seed, SECONDS[seed])) for seed, path in enumerate(paths)]


@pytest.fixture(scope="module")
def expected(whisper, clips):
    texts = from_transformers(whisper, clips[1])
    # The rows must differ, and end at different steps, or the batch would prove nothing.
    assert len(set(texts)) == len(texts) and len({len(text.split()) for text in texts}) > 1
    return texts


def predict(folder, paths, *overrides):
    with Predictor.open(["model=files", f"model.path={folder}", "device=cpu", "threads=1", *overrides]) as predictor:
        return predictor.predict(paths).to_pydict()


def with_settings(whisper, tmp_path, generation, config=()):
    folder = shutil.copytree(whisper, tmp_path / "model")
    for name, more in (("generation_config.json", generation), ("config.json", config)):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | dict(more)))
    return folder


def detected(folder, sounds):
    import transformers

    processor = transformers.WhisperProcessor.from_pretrained(folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    features = processor(sounds, sampling_rate=16_000, return_tensors="pt").input_features
    return [processor.decode([token]).strip("<|>") for token in model.detect_language(features).tolist()]


@pytest.mark.parametrize("engine", EXACT)
@pytest.mark.slow
def test_a_mixed_batch_has_transformers_text_and_each_rows_own_language(whisper, clips, expected, engine):
    languages = detected(whisper, clips[1])
    assert len(set(languages)) > 1
    found = predict(whisper, clips[0], f"engine={engine}")
    assert (found["prediction"], found["language"]) == (expected, languages)


@pytest.mark.slow
def test_whisper_cpp_has_each_rows_own_language_and_nearly_the_same_text(whisper, clips, expected):
    found = predict(whisper, clips[0], "engine=whisper", "parity.max_cer=1")
    assert found["language"] == detected(whisper, clips[1])
    assert sum(ours == theirs for ours, theirs in zip(found["prediction"], expected, strict=True)) >= 3


def test_auto_takes_onnxruntime_where_there_is_no_accelerator(whisper):
    with Predictor.open(["model=files", f"model.path={whisper}", "threads=1"]) as predictor:
        assert predictor.graphs[0].engine == "onnxruntime"


def test_auto_leaves_whisper_that_is_given_tensors_a_bare_graph(whisper):
    np.savez("in.npz", input_features=np.zeros((1, 80, 3000), "f"), decoder_input_ids=np.zeros((1, 2), int))
    with Predictor.open(["model=files", f"model.path={whisper}", "engine=torch", "data.path=in.npz"]) as predictor:
        assert predictor.task.name == "tensors"


def test_a_cache_that_stays_bound_to_the_device_gives_the_same_text(whisper, clips, expected):
    assert predict(whisper, clips[0], "engine=onnxruntime", "+engine.options.io_binding=true")["prediction"] == expected


@pytest.mark.slow
@pytest.mark.parametrize("engine", EXACT)
@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        (["task.language=de", "task.translate=true"], {"language": "de", "task": "translate"}),
        (["task.timestamps=true"], {"return_timestamps": True}),
    ],
)
def test_translation_and_timestamps(whisper, clips, expected, engine, overrides, options):
    wanted = from_transformers(whisper, clips[1][:1], **options)
    assert wanted != expected[:1]
    found = predict(whisper, clips[0][:1], f"engine={engine}", "stages.build.reference=false", *overrides)
    assert found["prediction"] == wanted


@pytest.mark.slow
@pytest.mark.parametrize("engine", EXACT)
def test_an_english_only_model_with_128_mel_bins(tmp_path, clips, engine):
    folder = whisper_folder(tmp_path / "model", multilingual=False, mel_bins=128)
    found = predict(folder, clips[0][:2], f"engine={engine}")
    assert (found["prediction"], found["language"]) == (from_transformers(folder, clips[1][:2]), ["en", "en"])
    with pytest.raises(UnsupportedError, match="only English"):
        predict(folder, clips[0], "task.translate=true")


def test_forced_ids_in_either_config_file_fix_no_language_and_translate_nothing(whisper, tmp_path, clips, expected):
    french, german, translate = 50265, 50261, 50358
    forced = [{"forced_decoder_ids": [[1, language], [2, translate]]} for language in (french, german)]
    assert (
        predict(with_settings(whisper, tmp_path, *forced), clips[0][:2], "engine=torch")["prediction"] == expected[:2]
    )


def test_the_models_own_settings_are_obeyed_or_refused_by_name(whisper, tmp_path, clips):
    folder = with_settings(whisper, tmp_path, {"language": "German", "task": "translate", "num_beams": 3})
    with pytest.raises(UnsupportedError, match=r"num_beams=3.*task.ignore_settings=\[num_beams\]"):
        predict(folder, clips[0])
    with pytest.raises(RequestError, match="ignore_settings cannot hold 'suppress_tokens'"):
        predict(folder, clips[0], "task.ignore_settings=[suppress_tokens]")
    with pytest.raises(UnsupportedError, match=r"task=translate\. Set task\.translate"):
        predict(folder, clips[0], "task.ignore_settings=[num_beams]")
    found = predict(folder, clips[0][:1], "engine=torch", "task.ignore_settings=[num_beams]", "task.translate=false")
    assert (found["prediction"], found["language"]) == (from_transformers(whisper, clips[1][:1], language="de"), ["de"])


def test_a_language_that_the_model_lacks_is_refused_with_its_codes(whisper):
    with pytest.raises(RequestError, match=r"cannot be 'pt-BR'\. Did you mean 'pt'\? Use one of .*de, "):
        predict(whisper, [], "task.language=pt-BR")


def test_norwegian_is_a_language_and_not_false(whisper, clips):
    found = predict(whisper, clips[0][1:2], "engine=torch", "task.language=no", "stages.build.reference=false")
    assert found["language"] == ["no"]


@pytest.mark.parametrize("seconds", [0.003, 0.5, 29.99, 30])
def test_the_spectrogram_is_the_feature_extractors(seconds):
    import transformers

    from pipeline.speech.spectrogram import log_mel

    extractor, samples = transformers.WhisperFeatureExtractor(), sound(1, seconds)
    wanted = extractor(samples, sampling_rate=16_000).input_features[0]
    np.testing.assert_allclose(log_mel(samples, extractor.mel_filters.T.astype("f"), 3000), wanted, atol=2e-3)
