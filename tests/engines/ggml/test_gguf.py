"""GGUF files that come with no source. The file is written here, so these need no converter."""

import importlib.util
import re
from pathlib import Path

import pytest

from pipeline import Device, EngineType, Graph, GraphBuilder, RequestError, RunError, read_model
from pipeline.devices.device import DeviceType
from pipeline.engines.ggml.devices import devices_of
from pipeline.errors import UnavailableError, UnsupportedError
from pipeline.models import named
from tests.language import ANY_QUALITY, CONTEXT, PROMPTS, tiny_gguf
from tests.makers import BRIEF, predict, records, write

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("llama_cpp"), reason="needs make install-ggml")


@pytest.fixture
def gguf(tmp_path):
    return tiny_gguf(tmp_path / "tiny.gguf")


def builder(**config):
    return GraphBuilder(EngineType.GGML).use_cpu().with_config({"threads": 1, **config})


def test_a_file_a_buffer_a_name_and_a_split_file_give_llama_cpps_own_reply(gguf):
    import llama_cpp

    own = llama_cpp.Llama(str(gguf), verbose=False, type_k=0, type_v=0, n_threads=1, n_threads_batch=1)
    messages = [{"role": "user", "content": PROMPTS[3]}]
    expected = own.create_chat_completion(messages, max_tokens=12, temperature=0, repeat_penalty=1)
    Path("parts").mkdir()
    tiny_gguf(Path("parts/tiny.gguf"), split_max_tensors=5)
    named.add("tiny-gguf", [Path("parts").absolute()])
    graphs = [
        builder().build_from_files([gguf]),
        builder(options={"n_batch": 5}).build_from_buffer([gguf.read_bytes()]),
        builder(model_name="tiny-gguf").build_from_cache(),
        GraphBuilder().with_config({"threads": 1}).build_from_files("parts"),
    ]
    for graph in graphs:
        with graph:
            assert isinstance(graph, Graph)
            assert (graph.engine, graph.device, graph.precision) == ("ggml", Device.cpu(), "fp32")
            assert "".join(graph.generate(messages, 12)) == expected["choices"][0]["message"]["content"].removeprefix(
                " "
            )


@pytest.mark.slow
def test_a_hub_file_is_benchmarked_and_reported(command, gguf):
    """The hub's own cache, which holds a file behind a link."""
    repository, commit = Path("hub/models--owner--name").absolute(), "a" * 40
    write(repository / "refs/main", commit)
    for name in ("f32.gguf", "other.gguf"):
        (link := repository / "snapshots" / commit / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(gguf)
    source = ["model=hub", "model.repo=owner/name", "model.file=f32.gguf", "parity.min_agreement=0", "threads=1"]
    cache = {"HF_HUB_CACHE": str(repository.parent), "HF_HUB_OFFLINE": "1"}
    printed = command("-m", *source, "precision=fp32,int8", *BRIEF, "tracking=none", env=cache).stdout
    assert re.search(r"precision +TTFT ms +tokens/s .* peak MB +agreement +perplexity", printed)
    assert "Best tokens_per_s" in printed
    assert [(run.model.revision, run.engine.precision) for run in records()] == [(commit, "fp32"), (commit, "int8")]


def test_it_gets_perplexity_alone_until_it_is_quantised(gguf):
    prompts = write("in.txt", "one\ntwo three\n")
    columns, record = predict(gguf, prompts, "task.max_new_tokens=5", "threads=1")
    assert all(columns["prediction"])
    assert set(record.build.parity) == {"perplexity", "tokens", "samples"}
    assert "token_agreement" not in record.metrics
    for precision in ("int8", "int4"):
        build = builder(precision=precision, parity=ANY_QUALITY).build(read_model(gguf))
        assert build.quality.source_perplexity == pytest.approx(record.metrics.perplexity)
        assert 0.5 < build.quality.agreement < 1
        assert read_model(build.model.path).precision == precision
    with pytest.raises(UnsupportedError, match="already int4"):
        builder(precision="fp16").build_from_files(build.model.path)


def test_the_context_size_and_the_layers_come_from_the_options(gguf):
    with builder(options={"n_ctx": 16}).build_from_files(gguf) as graph:
        assert len(list(graph.generate([1] * 10, 50))) == 6
        with pytest.raises(RequestError, match="16 tokens, which leaves no room for a reply in a context of 16"):
            graph.generate([1] * 16)
        with pytest.raises(RequestError, match="over 10,000 letters, spaces or signs in a row"):
            graph.generate("-" * 30_000)
    with pytest.raises(RequestError, match=f"has positions for {CONTEXT} tokens"):
        builder(options={"n_ctx": 4096}).build_from_files(gguf)
    with pytest.raises(UnsupportedError, match="n_gpu_layers=5 contradicts the device cpu"):
        builder(options={"n_gpu_layers": 5}).build_from_files(gguf)


def test_ggml_lists_its_devices():
    from pipeline.devices.cpu import cpu_name

    (cpu,) = devices_of(DeviceType.CPU)
    assert cpu.name.strip() in (cpu_name(), "CPU")


def test_a_reply_that_lost_its_cache_says_so(gguf):
    graph = builder().build_from_files(gguf)
    first, second = graph.generate("a", 9), graph.generate("b", 9)
    next(first), next(second)
    with pytest.raises(RunError, match="one reply at a time"):
        next(first)
    graph.close()
    with pytest.raises(RunError, match="closed"):
        next(second)
    with pytest.raises(RequestError, match="closed"):
        next(graph.generate("c"))


@pytest.mark.parametrize("length", [4, 300, -1000])
def test_a_cut_file_is_refused(gguf, length):
    with pytest.raises(RequestError, match=r"cannot read the GGUF file .*cut.gguf: \w.*Download"):
        read_model(write("cut.gguf", gguf.read_bytes()[:length]))


def test_what_cannot_run_it_names_what_can(gguf):
    with pytest.raises(UnsupportedError, match=r"format is gguf. Use engine=ggml"):
        GraphBuilder("torch").build_from_files(gguf)
    with pytest.raises(UnsupportedError, match="no decoder-only language model"):
        read_model(tiny_gguf(Path("encoder.gguf"), "bert"))
    with pytest.raises(RequestError, match=r"graph.generate"):
        builder().build_from_files(gguf).run({})


def test_a_missing_converter_says_how_to_get_it(llama, monkeypatch, tmp_path):
    monkeypatch.delenv("PIPELINE_LLAMA_CPP", raising=False)
    monkeypatch.setattr("sys.prefix", str(tmp_path))
    with pytest.raises(UnavailableError, match=r"make install-ggml.*PIPELINE_LLAMA_CPP"):
        builder().build_from_files(llama)
    with pytest.raises(RequestError, match=r"engine.options.converter is .*nowhere, which has no convert_hf"):
        builder(options={"converter": "nowhere"}).build_from_files(llama)
    write("checkout/convert_hf_to_gguf.py", "raise SystemExit('Model Llama is not supported')")
    monkeypatch.setenv("PIPELINE_LLAMA_CPP", "checkout")
    with pytest.raises(RunError, match=r"cannot convert .*: Model Llama is not supported. Use engine=torch"):
        builder().build_from_files(llama)
