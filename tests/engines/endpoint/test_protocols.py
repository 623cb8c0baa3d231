"""What each protocol sends, and replies that no real server gives on request."""

import base64
import datetime
import email
import itertools
import json
import struct
import threading
import time
from http.client import HTTPResponse

import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

from pipeline.engines.endpoint import embeddings, generation, invocations, transcriptions
from pipeline.engines.endpoint.events import events
from pipeline.engines.endpoint.failures import EndpointError, EndpointSetupError, Fault
from tests.servers import Raw, Stream, chunks, client_of, scripted

NAN = float("nan")
HELLO = [{"role": "user", "content": "Hello"}]
ROWS = pa.table({"text": ["a", "b"]})


def exchange(path, reply, make, *arguments, body=None, **settings):
    """The value, and the request that the server saw."""
    with scripted(reply) as server, client_of(server.url + path, model="m", body=body) as client:
        return client.send(make(client, *arguments, **settings)).value, server.requests[0]


def embed(reply, **settings):
    return exchange("/v1/embeddings", reply, embeddings.request, ["a", "é"], **settings)


def chat(reply, **settings):
    return exchange("/v1/chat/completions", reply, generation.chat, HELLO, **settings)


def transcribe(reply, **settings):
    return exchange("/v1/audio/transcriptions", reply, transcriptions.request, b"RIFF\r\n--\xff", **settings)


def invoke(predictions, rows=ROWS, **settings):
    return exchange("/invocations", {"predictions": predictions}, invocations.request, rows, **settings)


def items(*pairs):
    return {"data": [{"index": index, "embedding": vector} for index, vector in pairs]}


def test_vectors_are_put_in_order_and_may_come_as_base64():
    packed = base64.b64encode(struct.pack("<2f", 0.5, -2)).decode()
    found, seen = embed(items((1, packed), (0, [1, 0.25])), body={"dimensions": 2})
    assert (found.tolist(), found.dtype) == ([[1, 0.25], [0.5, -2]], "float32")
    assert seen.json == {"model": "m", "input": ["a", "é"], "dimensions": 2}


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (items((0, [1])), "1 vectors for 2 texts"),
        (items((0, [1]), (1, [1]), (1, [1])), "3 vectors for 2 texts"),
        (items((0, [1]), (0, [2])), "indices"),
        (items((1, [1]), (2, [2])), "indices"),
        ({"data": [{"embedding": [1]}, {"embedding": [2]}]}, "indices"),
        (items((0, [1]), (1, [1, 2])), "differ in length"),
        (items((0, []), (1, [])), "not one vector"),
        (items((0, [[1]]), (1, [[2]])), "not one vector"),
        *[(items((0, [1, 2]), (1, [1, bad])), "no finite number") for bad in (NAN, None, "2", 1e39, 10**400)],
        (b"<html>Welcome</html>", "not JSON. It was: <html>Welcome"),
        (b"\xff\xfe\x00", "not JSON"),
        (b"[" * 100_000, "does not follow"),
        ({"embeddings": []}, "it has no 'data'"),
        ([1, 2], "does not follow the embeddings protocol"),
    ],
    ids=range(18),
)
def test_wrong_vectors_are_refused(reply, message):
    with pytest.raises(EndpointError) as caught:
        embed(reply)
    assert caught.match(message) and caught.value.fault is Fault.REPLY


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.sets(st.integers(1, 70)))
def test_events_do_not_depend_on_where_the_bytes_are_cut(newline, cuts):
    lines = ["\ufeffdata: é\u2028", "", ": ping", "", "id: 1", "data:a", "data:  b", "", "data: cut"]
    body = newline.join(line.encode() for line in lines) + newline
    edges = [0, *sorted(cut for cut in cuts if cut < len(body)), len(body)]
    found = list(events((end, body[start:end]) for start, end in itertools.pairwise(edges)))
    assert [event.data.decode() for event in found] == ["é\u2028", "a\n b"]
    assert found[0].time_s == next(edge for edge in edges if edge > body.index(newline * 2) + len(newline))


def test_only_chunks_with_text_or_reasoning_are_clocked_and_the_counts_are_the_servers():
    zeros = {"prompt_tokens": 0, "completion_tokens": 0}
    opening = [
        {"choices": [{"delta": {"role": "assistant", "content": None}}], "usage": zeros},
        b": ping\n\n",
        {"choices": [{"delta": {"reasoning_content": "Hm"}}], "usage": None},
    ]
    stream = Stream([*opening, *chunks(["two words", "", "\ud83d", "\ude00"], "length", (7, 9))])
    found, seen = chat(stream, max_tokens=9, seed=None, body={"top_k": 1, "max_tokens": 9})
    assert (found.text, found.finish_reason, len(found.chunk_times)) == ("two words😀", "length", 4)
    assert (found.prompt_tokens, found.completion_tokens) == (7, 9)
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    assert seen.json == {"model": "m", "messages": HELLO, "max_tokens": 9, "top_k": 1, **streamed}


@pytest.mark.parametrize("usage", [None, (0, 0)])
def test_counts_that_the_server_lacks_are_not_made_up(usage):
    stream = Stream(chunks(["a", "b"], usage=usage, chat=False))
    found, seen = exchange("/v1/completions", stream, generation.completion, (1, 5), body={"stream_options": None})
    assert (found.text, found.prompt_tokens, found.completion_tokens) == ("ab", None, None)
    assert seen.json == {"model": "m", "prompt": [1, 5], "stream": True}


def test_a_chunk_is_clocked_when_it_arrives(monkeypatch):
    reads, between, read = threading.Semaphore(0), [], HTTPResponse.read1
    monkeypatch.setattr(HTTPResponse, "read1", lambda *arguments: reads.release() or read(*arguments))

    def in_two_parts():
        first, *rest = chunks(["a", "b"])
        yield first
        # The client has taken the first chunk once it asks for more.
        if reads.acquire(timeout=60) and reads.acquire(timeout=60):
            between.append(time.perf_counter())
        yield from rest

    first, second = chat(Stream(in_two_parts()))[0].chunk_times
    assert first < between[0] < second


WORD, END, DONE = chunks(["a"])
NO_LENGTH = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
BROKEN_STREAMS = {
    "dropped": (Stream([WORD], dropped=True), Fault.CONNECTION, "hung up"),
    "ended early": (Stream([WORD]), Fault.CONNECTION, "no finish reason"),
    "empty": (Stream([]), Fault.CONNECTION, "no finish reason"),
    "done early": (Stream([WORD, DONE]), Fault.CONNECTION, "no finish reason"),
    "closed early": (Raw([NO_LENGTH + f"data: {json.dumps(WORD)}\n\n".encode()]), Fault.CONNECTION, "no finish"),
    "error": (Stream([WORD, {"error": {"message": "died", "code": 500}}, DONE]), Fault.SERVER, "died"),
    "error after the end": (Stream([WORD, END, {"error": "died"}]), Fault.SERVER, "died"),
    "row's error": (Stream([{"error": {"message": "too long", "code": 400}}, DONE]), Fault.ROWS, "too long"),
    "error field": (Stream([WORD, b'error: {"message": "too long", "code": 400}\n\n', END]), Fault.ROWS, "too long"),
    "error event": (Stream([WORD, b"event: error\ndata: died\n\n", END]), Fault.SERVER, "died"),
    "aborted": (Stream(chunks(["a"], "abort")), Fault.SERVER, "'abort'"),
    "filtered": (Stream(chunks(["a"], "content_filter")), Fault.ROWS, "'content_filter'"),
    "refused": (Stream([{"choices": [{"delta": {"refusal": "No"}}]}, END]), Fault.ROWS, "refused"),
    "garbled": (Stream([WORD, '{"choi', END, DONE]), Fault.REPLY, "not JSON"),
    "two answers": (Stream([{"choices": [{"index": 1, "text": "b"}]}, END]), Fault.REPLY, "more than one"),
    "goes on": (Stream([END, WORD]), Fault.REPLY, "after its finish"),
    "bad count": (Stream(chunks(["a"], usage=(1, -1))), Fault.REPLY, "no count"),
    "not streamed": ({"choices": [{"text": "a"}]}, Fault.REPLY, "not a stream"),
}


@pytest.mark.parametrize(("reply", "fault", "message"), BROKEN_STREAMS.values(), ids=BROKEN_STREAMS)
def test_part_of_an_answer_is_never_taken_for_all_of_it(reply, fault, message):
    with pytest.raises(EndpointError) as caught:
        chat(reply)
    assert caught.match(message) and caught.value.fault is fault


@pytest.mark.parametrize("body", [{"max_tokens": 5}, {"messages": []}, {"stream": False}, {"model": "x"}, {"n": 2}])
def test_the_body_option_cannot_change_what_the_job_asks_for(body):
    with pytest.raises(EndpointSetupError, match="Remove"):
        chat(Stream([END]), body=body, max_tokens=9)


def test_a_recording_goes_as_a_form():
    reply = {"text": " Hi. ", "language": "english", "segments": [{"id": 0, "start": 0, "end": 1.5, "text": " Hi."}]}
    body = {"temperature": 0, "timestamp_granularities": ["segment", "word"]}
    found, seen = transcribe(reply, filename='a"\r\n.wav', language="en", timestamps=True, body=body)
    assert found == transcriptions.Transcript("Hi.", "english", [{"start": 0, "end": 1.5, "text": "Hi."}])
    form = email.message_from_bytes(f"Content-Type: {seen.headers['Content-Type']}\r\n\r\n".encode() + seen.body)
    parts = form.get_payload()
    assert [
        (part.get_param("name", header="Content-Disposition"), part.get_payload(decode=True)) for part in parts
    ] == [
        ("response_format", b"verbose_json"),
        ("temperature", b"0"),
        ("timestamp_granularities[]", b"segment"),
        ("timestamp_granularities[]", b"word"),
        ("model", b"m"),
        ("language", b"en"),
        ("file", b"RIFF\r\n--\xff"),
    ]
    assert parts[-1].get_filename() == "a%22%0D%0A.wav"


@pytest.mark.parametrize(
    "reply", [{}, {"text": None}, {"text": "a"}, {"text": "a", "segments": [{"start": NAN, "end": 1, "text": "a"}]}]
)
def test_a_transcript_that_lacks_what_was_asked_for_is_refused(reply):
    with pytest.raises(EndpointError, match="does not follow"):
        transcribe(reply, timestamps=True)


def test_raw_rows_go_to_mlflow_with_bytes_as_base64():
    rows = pa.table({"image": [b"\xff\x00", None], "day": [datetime.date(2020, 1, 2)] * 2, "n": [2**60 + 1, 2]})
    _, seen = invoke([1, 2], rows, body={"top_k": 3})
    data = [["/wA=", "2020-01-02", 2**60 + 1], [None, "2020-01-02", 2]]
    assert seen.json == {"dataframe_split": {"columns": ["image", "day", "n"], "data": data}, "params": {"top_k": 3}}


@pytest.mark.parametrize(
    ("predictions", "columns"),
    [
        ([{"a": "x", "b": 1}, {"b": 0.5, "a": NAN, "c": [1]}], {"a": ["x", None], "b": [1, 0.5], "c": [None, [1]]}),
        ([{"found": []}, {"found": [{"score": 0.5}]}], {"found": [[], [{"score": 0.5}]]}),
        ([[1.5, 2], [3, 4]], {"predictions": [[1.5, 2], [3, 4]]}),
        (["yes", "no"], {"predictions": ["yes", "no"]}),
        ({"y": [[1], [2]], "z": [3, 4]}, {"y": [[1], [2]], "z": [3, 4]}),
    ],
)
def test_each_shape_of_predictions_becomes_columns(predictions, columns):
    assert invoke(predictions)[0].to_pydict() == columns


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ([1], "1 predictions for 2 rows"),
        ([], "0 predictions for 2 rows"),
        ({"y": [1, 2], "z": [1, 2, 3]}, "3 predictions for 2 rows"),
        *[(shapeless, "neither rows nor columns") for shapeless in ("ab", None, 7, {}, {"y": 1}, [{}, {}])],
        ([1, NAN], "NaN"),
        ([{"v": [1, NAN]}, {"v": [1, 2]}], "NaN"),
        ([{"found": [{"score": float("inf")}]}, {"found": []}], "infinity"),
        ([1, "a"], "does not follow"),
        ([1, 10**30], "does not follow"),
    ],
)
def test_wrong_predictions_are_refused(predictions, message):
    with pytest.raises(EndpointError, match=message):
        invoke(predictions)
