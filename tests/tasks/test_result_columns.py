from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.config.composer import Composer
from pipeline.config.schema import DataConfig
from pipeline.config.steps import steps_of
from pipeline.data.dataset import Dataset
from pipeline.jobs.chain.check import check_chain
from pipeline.jobs.chain.check_columns import ChainColumns
from pipeline.tasks.result_columns import ALWAYS
from pipeline.tasks.table import TASKS
from tests import image_models, language, makers, span_models, voices, whispers

classifier = partial(makers.bert_folder, head="BertForSequenceClassification")
nli = partial(classifier, id2label={0: "contradiction", 1: "entailment"})
TEXT, PAIR, SHORT = "data.column=text", "data.column=[text,more]", "task.max_new_tokens=2"
CASES = [
    ("classify_text", classifier, [[TEXT], [TEXT, "task.top_k=2"]]),
    ("classify_zero_shot", nli, [[TEXT, "task.labels=[a,b]"], [TEXT, "task.labels=[a,b]", "task.multi_label=true"]]),
    ("rerank", partial(classifier, num_labels=1), [[PAIR], [PAIR, "data.group=more"]]),
    ("embed", makers.bert_folder, [[TEXT]]),
    ("classify_tokens", span_models.tagger, [[TEXT]]),
    ("answer_question", span_models.answerer, [[PAIR]]),
    ("classify_image", makers.resnet_folder, [["data.column=image", "task.top_k=2"]]),
    ("embed_image", partial(image_models.saved, "ViTModel"), [["data.column=image"]]),
    ("detect_objects", partial(image_models.saved, "YolosForObjectDetection"), [["data.column=image"]]),
    ("transcribe", whispers.whisper_folder, [["data.column=clip"], ["data.column=clip", "task.timestamps=true"]]),
    ("speak", voices.voice_file, [[TEXT]]),
    (
        "generate",
        language.llama_folder,
        [[TEXT, SHORT], [TEXT, SHORT, "task.details=true"], [TEXT, "task.choices=[a,b]"], [TEXT, "task.json_schema=s"]],
    ),
]


def test_every_bundled_task_is_listed():
    assert {*ALWAYS, "tensors"} == {*TASKS} == {"tensors", *(name for name, _, _ in CASES)}


@pytest.mark.slow
@pytest.mark.parametrize(("task", "make", "requests"), CASES, ids=[name for name, _, _ in CASES])
def test_the_columns_that_a_chain_expects_are_those_that_the_task_gives(task, make, requests, monkeypatch):
    make(model := Path("model"))
    whispers.wav_file(Path("clip.wav"), whispers.sound(0, 0.5))
    rows = {"text": ["a cat"], "more": ["a dog"], "image": image_models.photos([(60, 40)]), "clip": ["clip.wav"]}
    pq.write_table(pa.table(rows), "rows.parquet")
    makers.write("s", '{"type": "boolean"}')
    columns = ChainColumns([], Dataset(DataConfig(path="rows.parquet")))
    monkeypatch.setattr("pipeline.jobs.chain.check.ChainColumns", partial(_with_steps, columns))
    for request in requests:
        given = [*request, "engine=auto" if task == "speak" else "engine=torch"]
        with Composer(["job=predict", *(f"steps.a.{text}" for text in (f"model.path={model}", *given))]) as composer:
            check_chain(steps_of(composer.config()), columns.data)
        makers.predict(model, "rows.parquet", *given)
        made, expected = pq.read_table("out.parquet").drop_columns(list(rows)), columns.results.pop("a")
        assert expected.task == task
        assert {each.name: _kind(each.type) for each in made.schema} == {n: _kind(t) for n, t in expected.types.items()}
        assert not expected.labels or made["prediction"][0].as_py() in expected.labels


def _with_steps(columns, steps, _):
    columns.steps = steps
    return columns


def _kind(kind):
    tests = (pa.types.is_nested, pa.types.is_floating, pa.types.is_integer)
    return next((test.__name__ for test in tests if test(kind)), "text")
