"""Both jobs with task=generate, on torch."""

import json
import math

import numpy as np
import pytest

import pipeline
from pipeline import Device, GraphBuilder, RequestError, RunContext, RunRecord, read_model
from pipeline.analysis.comparison import match_cases
from pipeline.build.decoder.gate import continuations
from pipeline.build.kinds import DECODER
from pipeline.config.check import checked
from pipeline.config.settings import settings_of
from pipeline.engines.table import bundled_engines
from pipeline.jobs.statistics import speed_of
from pipeline.jobs.timing import Repeat, TokenTimes
from pipeline.predictor.context import context_with
from pipeline.records.run import sections
from pipeline.replay.guard import require_harmless
from pipeline.replay.restore import _migrated
from pipeline.runs.launch import Launch
from pipeline.stages import load
from pipeline.tasks.table import make_task
from pipeline.tuning.options import find_options
from tests.language import CONTEXT, PROMPTS, from_transformers, llama_folder
from tests.makers import BRIEF, STORED, predict, stored_run, write

TORCH = ("engine=torch", "task.max_new_tokens=12", "threads=1")


def lines(*prompts):
    return write("in.jsonl", "".join(json.dumps({"id": n, "prompt": p}) + "\n" for n, p in enumerate(prompts)))


def config_of(*overrides):
    with Launch([*overrides, "tracking=none"]) as launch:
        return checked(launch.compose())


def test_raw_text_messages_and_a_system_message_match_transformers(llama):
    columns, _ = predict(llama, lines(*PROMPTS), *TORCH, "task.chat=false")
    assert list(columns) == ["id", "prompt", "prediction"]
    assert columns["prediction"] == from_transformers(llama, PROMPTS, 12, chat=False)
    system, turns = {"role": "system", "content": "Be brief"}, [{"role": "user", "content": "Hi"}] * 2
    columns, _ = predict(llama, lines("Hi", turns), *TORCH, "task.system='Be brief'")
    assert columns["prediction"] == from_transformers(llama, [[system, turns[0]], [system, *turns]], 12)


def test_the_prompt_column_is_found_under_a_title(llama):
    columns, _ = predict(llama, write("in.csv", "Questions\n\nprompt\nHi\n"), *TORCH)
    assert columns == {"prompt": ["Hi"], "prediction": from_transformers(llama, ["Hi"], 12)}


def test_a_model_with_no_template_takes_raw_text(tmp_path):
    base = llama_folder(tmp_path / "base", template=None)
    assert predict(base, lines("Hi"), *TORCH)[0]["prediction"] == from_transformers(base, ["Hi"], 12, chat=False)
    with pytest.raises(RequestError, match="no chat template"):
        predict(base, lines("Hi"), *TORCH, "task.chat=true")


def test_a_stop_string_ends_only_its_own_row(llama):
    whole = from_transformers(llama, PROMPTS, 12)
    stop = next(text[3:5] for text in whole if len(text) > 6 and text[3:5].isalpha())
    columns, record = predict(llama, lines(*PROMPTS), *TORCH, f"task.stop=['{stop}','\\n\\n']", "task.details=true")
    assert columns["prediction"] == [text.partition(stop)[0] for text in whole] != whole
    assert record.metrics.output_tokens == sum(columns["output_tokens"])
    assert record.metrics.rows_unfinished == columns["finish_reason"].count("length") > 0


def test_a_prompt_beyond_the_context_is_a_row_error(llama):
    rows = lines("Hi", "a" * CONTEXT, None, [{"role": "tool", "content": "1"}], "a" * (CONTEXT - 24), "Hi")
    with pytest.raises(RequestError, match=rf"Row 2 .* has 1\d\d tokens, .* context of {CONTEXT}"):
        predict(llama, rows, *TORCH)
    columns, record = predict(llama, rows, *TORCH, "job.on_error=skip", "task.details=true")
    assert [text is None for text in columns["prediction"]] == [False, True, True, True, False, False]
    assert "No tools here" in columns["error"][3]
    assert columns["finish_reason"][4] == "context"
    assert columns["prompt_tokens"][4] + columns["output_tokens"][4] == CONTEXT
    assert columns["prediction"][0] == from_transformers(llama, ["Hi"], 12)[0]
    assert record.metrics.rows_failed == 3
    assert predict(llama, rows, *TORCH, "job.on_error=skip", "task.max_length=40")[1].metrics.rows_failed == 4


def test_sampled_rows_follow_the_seed_and_not_the_batch(llama):
    def sampled(*overrides):
        return predict(llama, lines(*["Hi"] * 4, *PROMPTS), *TORCH, "task.temperature=1", *overrides)[0]["prediction"]

    first = sampled()
    assert len(set(first[:4])) == 4
    assert sampled("batch_size=2") == first != sampled("seed=1")


def test_perplexity_is_transformers_own(llama):
    import torch
    import transformers

    build = GraphBuilder("torch").for_generation().use_cpu().with_config({"threads": 1}).build(read_model(llama))
    model, losses = transformers.AutoModelForCausalLM.from_pretrained(llama), []
    for prompt, truth in zip(*continuations(build), strict=True):
        losses.append(
            model(torch.tensor([prompt + truth]), labels=torch.tensor([[-100] * len(prompt) + truth])).loss.item()
        )
    assert build.quality.perplexity == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
    assert build.quality.tokens == 1024


def test_the_measures_are_as_defined():
    times = TokenTimes(
        prompt_tokens=100, streams=1, first_ns=[int(50e6), int(150e6)], between_ns=[int(10e6), int(30e6)] * 2
    )
    figures = speed_of([Repeat([int(90e6), int(190e6)], int(300e6), 0, 0, 0, None, 1, {}, tokens=times)], batch_size=2)
    expected = {"ttft_ms": 100, "tpot_p50_ms": 20, "tpot_p99_ms": 30, "tokens_per_s": 100}
    expected |= {"prefill_tokens_per_s": 2000, "output_tokens_per_s": 40}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


@pytest.mark.slow
def test_a_benchmark_times_fixed_lengths_and_can_be_reproduced(command, llama):
    lengths = ["data.sequence_length=20", "task.max_new_tokens=40", "batch_size=2", "threads=1"]
    record = pipeline.run(["model=files", f"model.path={llama}", "engine=torch", "tracking=none", *lengths, *BRIEF])
    (process,) = json.loads((record.folder / "samples.json").read_text())["processes"]
    requests, tokens = len(process["latencies_ns"]), process["tokens"]
    assert (tokens["prompt_tokens"], len(tokens["first_ns"]), len(tokens["between_ns"])) == (
        20,
        requests,
        39 * requests,
    )
    assert sum(tokens["first_ns"]) + sum(tokens["between_ns"]) < sum(process["latencies_ns"])
    assert (record.task.name, record.metrics.token_agreement) == ("generate", 1)
    printed = command("reproduce", record.folder, "tracking=none").stdout
    assert all(word in printed for word in ("20+40 tokens", "TTFT ms", "tokens/s", "perplexity", "identical"))


@pytest.mark.parametrize(
    ("overrides", "task"),
    [
        ([], "generate"),
        (["engine=torch", "precision=bf16"], "generate"),
        (["engine=onnxruntime", "task.max_new_tokens=4"], "generate"),
        (["engine=onnxruntime"], "tensors"),
        (["engine=torch_compile"], "tensors"),
        (["data.shapes.input_ids=[1,8]"], "tensors"),
        (["job.profile=true"], "tensors"),
        (["engine.options.fusion=off"], "tensors"),
    ],
)
def test_auto_generates_unless_the_request_is_for_a_forward_pass(llama, overrides, task):
    assert context_with("model", config_of("model=files", f"model.path={llama}", *overrides)).task.name == task


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["engine=onnxruntime", "task=generate"], "onnxruntime does not generate text. Use engine=torch or"),
        (["task.max_length=999"], "has positions for 128 tokens"),
        (["task.normalize=true"], "does not apply to the task generate"),
    ],
)
def test_wrong_requests_are_refused(llama, overrides, message):
    with pytest.raises(RequestError, match=message):
        context_with("build", config_of("model=files", f"model.path={llama}", *overrides))


def test_lengths_beyond_the_context_are_refused_before_the_build(llama):
    lengths = ["data.sequence_length=120", "task.max_new_tokens=20"]
    with pytest.raises(RequestError, match="do not fit in a context of 128"):
        load(RunContext(sections(config_of("model=files", f"model.path={llama}", *lengths)), RunRecord()))


@pytest.mark.slow
@pytest.mark.thorough
def test_an_engine_that_cannot_generate_times_a_forward_pass(llama):
    record = pipeline.run(["model=files", f"model.path={llama}", "engine=onnxruntime", "tracking=none", *BRIEF])
    assert (record.task.name, record.build.parity.max_error < 1e-4) == ("tensors", True)
    assert any("onnxruntime does not generate" in warning for warning in record.warnings)


def test_other_models_do_not_generate(net):
    with pytest.raises(RequestError, match=r"task.stop does not apply to the task tensors"):
        context_with("model", config_of("model=files", f"model.path={net}", "task.stop=x"))
    with pytest.raises(RequestError, match="cannot generate text"):
        GraphBuilder().for_generation().build_from_files(net)
    with pytest.raises(RequestError, match=r"for_generation\(\)"):
        GraphBuilder().build_from_files(net).generate("Hi")


def test_auto_takes_mlx_first_on_metal_only(llama):
    def order(device):
        return [engine.name for engine in DECODER.in_order(bundled_engines(), read_model(llama), device)]

    assert order(Device.metal())[0] == "mlx"
    assert order(Device.cpu())[:3] == ["onnxruntime_genai", "ggml", "torch"]


def test_runs_from_before_generation_keep_their_meaning():
    old = RunRecord.load(STORED / "run")
    assert settings_of(old.config) == settings_of(
        config_of(*(text for text in old.overrides if "tracking" not in text))
    )
    old.data["shapes"] = {"input_ids": [1, 128]}
    assert _migrated(old.to_dict()["config"], old)["task"]["_target_"] == "pipeline.tasks.tensors.Tensors"


def test_a_task_that_starts_from_auto_gets_only_the_options_that_it_had():
    task = make_task(config_of("task._target_=pipeline.tasks.tensors.Tensors")["task"])
    assert task.identity() == make_task(config_of("task=tensors")["task"]).identity()


def test_a_forward_pass_is_not_compared_with_a_request():
    with pytest.raises(RequestError, match="one generates text and the other does not"):
        match_cases([stored_run("old", [1, 1])], [stored_run("new", [30, 30], ttft_ms=1)], 0.05)


@pytest.mark.parametrize(
    ("engines", "tried"), [(["onnxruntime"], {"onnxruntime"}), (["onnxruntime", "torch"], {"torch"})]
)
def test_tune_does_not_race_forward_passes_against_requests(llama, engines, tried):
    named = {name: config_of(f"engine={name}")["engine"] for name in engines}
    options = find_options(config_of("model=files", f"model.path={llama}"), named, {"engine": engines})
    assert {variant.engine for variant in options.variants} == tried


def test_a_stored_config_cannot_name_the_converter():
    with pytest.raises(RequestError, match=r"engine_options.ggml.converter is x.py"):
        require_harmless({"engine_options": {"ggml": {"converter": "x.py"}}})
