"""Encoder-decoder models through the real Predictor, against transformers' `generate`."""

import shutil
from pathlib import Path

import pytest

from pipeline import Predictor
from tests.seq2seq import SOURCES, SUMMARISER, from_transformers, seq2seq_folder, with_settings

COUNT = 14
slow, thorough = pytest.mark.slow, pytest.mark.thorough
ENGINES = ["onnxruntime", "torch", pytest.param("ctranslate2", marks=slow)]


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return seq2seq_folder(tmp_path_factory.mktemp("t5"), "t5", feed_forward_proj="gated-gelu")


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    return with_settings(seq2seq_folder(tmp_path_factory.mktemp("bart"), "bart"), **SUMMARISER)


def edited(folder, **settings):
    return with_settings(shutil.copytree(folder, Path("model").absolute(), dirs_exist_ok=True), **settings)


def opened(folder, *overrides):
    return Predictor.open(
        ["model=files", f"model.path={folder}", "device=cpu", "threads=1", "task=generate", *overrides]
    )


def replies(folder, *overrides, sources=SOURCES):
    """From one mixed batch, which must give what a row gives alone."""
    with opened(folder, *overrides) as predictor:
        together = predictor.predict(sources)["prediction"].to_pylist()
        assert predictor.predict(sources[:1])["prediction"].to_pylist() == together[:1]
    return together


@pytest.mark.parametrize("engine", ENGINES)
def test_greedy_replies_are_those_of_transformers(t5, engine):
    expected = from_transformers(t5, SOURCES, max_new_tokens=COUNT)
    assert len(set(expected)) > 4
    assert replies(t5, f"engine={engine}", f"task.max_new_tokens={COUNT}") == expected


@pytest.mark.parametrize("engine", ENGINES)
def test_a_summariser_has_its_own_beams_lengths_and_forced_tokens(bart, engine):
    expected = from_transformers(bart, SOURCES)
    assert expected != from_transformers(bart, SOURCES, num_beams=1)
    assert replies(bart, f"engine={engine}") == expected
