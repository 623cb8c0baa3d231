"""Faults of the connection and of HTTP, which all protocols share."""

import itertools
import pickle
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest

from pipeline.engines.endpoint import connection, embeddings
from pipeline.engines.endpoint.failures import EndpointError, EndpointSetupError, Fault
from tests.engines.endpoint.calls import GOOD, client, embed, failure
from tests.makers import wait_until
from tests.servers import SILENCE, Raw, Reply, Stream, client_of, scripted, vectors

OK = b"HTTP/1.1 200 OK\r\n"


def noting_waits(client):
    """The list of the seconds that the client waits for, which pass at once."""
    waits = []
    client._closed.wait = waits.append
    return waits


def test_a_prepared_request_is_sent_again_and_again_on_one_connection():
    with scripted(GOOD) as server, client(server) as ours:
        ours.connect()
        request = embeddings.request(ours, ["a"])
        answers = [ours.send(request) for _ in range(3)]
        assert ours._idle[0]._socket.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    assert [seen.json for seen in server.requests] == [{"model": "m", "input": ["a"]}] * 3
    assert len(server.connections) == 1
    times = [time_s for answer in answers for time_s in (answer.sent_s, answer.received_s)]
    assert times == sorted(set(times))


def test_callers_at_once_each_have_a_connection_and_their_own_answer():
    together = threading.Barrier(4, timeout=60)

    def answer(seen):
        together.wait()
        return vectors([[int(seen.json["input"][0])]])

    with scripted(answer) as server, client(server) as ours, ThreadPoolExecutor(4) as pool:
        ours.connect(4)
        assert list(pool.map(lambda n: embed(ours, str(n)), range(12))) == [[[n]] for n in range(12)]
    assert len(server.connections) == 4


def test_a_connection_that_the_server_closed_is_replaced_and_nothing_is_sent_twice():
    body = b'{"data": [{"index": 0, "embedding": [1, 2]}]}'
    ends_by_closing = Raw([b"HTTP/1.0 200 OK\r\n\r\n", 0.01, body])
    script = GOOD, Reply(GOOD, headers={"Connection": "close"}), ends_by_closing, GOOD
    with scripted(*script) as server, client(server) as ours:
        embed(ours)
        server.hang_up()
        assert [embed(ours) for _ in range(3)] == [[[1, 2]]] * 3
    assert len(server.requests) == len(server.connections) == 4


TRANSIENT = {
    "hangs up": (Raw(), Fault.CONNECTION),
    "no HTTP": (Raw([b"SSH-2.0\r\n"]), Fault.CONNECTION),
    "short body": (Raw([OK + b'Content-Length: 99\r\n\r\n{"data": []}']), Fault.CONNECTION),
    "short chunks": (Stream([b'{"data": []}'], dropped=True), Fault.CONNECTION),
    "408": (Reply(status=408), Fault.TIMEOUT),
    "429": (Reply(status=429), Fault.BUSY),
    "500": (Reply(status=500), Fault.SERVER),
    "503": (Reply(b"<html>", 503), Fault.SERVER),
    "error under 200": (Reply({"error": "out of memory"}), Fault.SERVER),
}


@pytest.mark.parametrize(("reply", "fault"), TRANSIENT.values(), ids=TRANSIENT)
def test_a_passing_fault_is_retried_only_if_retries_are_on(reply, fault):
    with scripted(GOOD, reply, reply, GOOD) as server, client(server) as once, client(server, True) as again:
        embed(once)
        error = failure(once, EndpointError)
        assert (error.fault, len(server.requests), once.retried) == (fault, 2, 0)
        noting_waits(again)
        assert (embed(again), len(server.requests), again.retried) == ([[1, 2]], 4, 1)


def test_retries_are_bounded_and_their_waits_grow_to_a_limit():
    with scripted(Reply({"error": {"message": "down"}}, 502)) as server, client(server, True, retries=8) as ours:
        waits = noting_waits(ours)
        error = failure(ours, EndpointError, r"answered 502: down\. It was tried 9 times")
    assert len(server.requests) == 9
    assert all(most / 2 <= wait <= most for wait, most in zip(waits, [0.5, 1, 2, 4, 8, 16, 16, 16], strict=True))
    assert len(set(waits)) == 8
    assert pickle.loads(pickle.dumps(error)).fault is Fault.SERVER


@pytest.mark.parametrize(
    ("header", "least", "most"),
    [("7", 7, 7.25), (100, 40, 100.25), (-100, 0.25, 0.5), ("soon", 0.25, 0.5), ("-3", 0.25, 0.5), ("nan", 0.25, 0.5)],
)
def test_retry_after_is_obeyed_as_seconds_or_a_date(header, least, most):
    header = header if isinstance(header, str) else formatdate(time.time() + header, usegmt=True)
    with scripted(Reply(b"", 429, {"Retry-After": header}), GOOD) as server, client(server, True) as ours:
        waits = noting_waits(ours)
        assert embed(ours) == [[1, 2]]
    assert len(waits) == 1 and least <= waits[0] <= most


def test_a_server_that_asks_for_a_long_wait_is_not_tried_again():
    with scripted(Reply(b"", 429, {"Retry-After": 3600})) as server, client(server, True) as ours:
        failure(ours, EndpointError, "a wait of 3600 s")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, {"error": {"message": "too long", "code": 400}}),
        (400, {"error_code": "BAD_REQUEST", "message": "too", "stack_trace": "Traceback\n  File\nlong\n"}),
        (413, {"message": "too long", "code": 413, "type": "Validation"}),
        (422, {"detail": "too long"}),
        (424, {"error": "too long"}),
        (413, b"too\nlong"),
    ],
)
def test_refused_rows_are_not_sent_again(status, body):
    with scripted(Reply(body, status)) as server, client(server, True) as ours:
        error = failure(ours, EndpointError)
    assert (str(error), error.fault) == (f"The server answered {status}: too long.", Fault.ROWS)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Reply(status=401), "key_env"),
        (Reply(status=403), "key_env"),
        (Reply(status=404), "engine.options.url"),
        (Reply(status=405), "engine.options.url"),
        (Reply({"error": {"message": "Use --embeddings"}}, 501), "Use --embeddings"),
        (Reply({"error": {"message": "No credit", "type": "insufficient_quota", "code": "spent"}}, 429), "No credit"),
        (Reply(b"", 307, {"Location": "/other/embeddings?sig=abc"}), "redirects to /other/embeddings, which"),
    ],
)
def test_what_no_request_can_pass_ends_the_job_at_once(reply, message):
    with scripted(reply, GOOD) as server, client(server, True) as ours:
        failure(ours, EndpointSetupError, message)
    assert (len(server.requests), server.gets) == (1, [])


def trickle(start):
    return Raw(itertools.chain([start], itertools.cycle([b"a", 0.005])))


@pytest.mark.parametrize("reply", [SILENCE, trickle(OK + b"X: "), trickle(OK + b"Content-Length: 999999\r\n\r\n")])
def test_the_deadline_holds_for_the_whole_reply(reply):
    with scripted(reply) as server, client(server, timeout_s=0.05) as ours:
        error = failure(ours, EndpointError)
    assert "timeout_s=0.05" in str(error) and error.fault is Fault.TIMEOUT


def test_a_late_reply_is_never_taken_for_the_next_request():
    gave_up = threading.Event()
    with scripted(lambda _: gave_up.wait() and vectors([[9]]), GOOD) as server, client(server, timeout_s=0.05) as ours:
        failure(ours, EndpointError)
        wait_until(lambda: server.requests)
        gave_up.set()
        vars(ours.options)["timeout_s"] = 60
        assert embed(ours) == [[1, 2]]


def test_a_server_that_is_absent_reads_nothing_or_never_shakes_hands():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{deaf.getsockname()[1]}/v1/embeddings"
        with client_of(f"http://{place}", model="m", timeout_s=0.05) as ours:
            with pytest.raises(EndpointError, match=r"refused\. Check that the server runs"):
                ours.connect()
            deaf.listen()
            failure(ours, EndpointError, r"options\.timeout_s", text="a" * 2**24)
        with client_of(f"https://{place}", model="m", connect_timeout_s=0.05) as ours:
            failure(ours, EndpointError, "connect_timeout_s")


def test_a_refusal_that_comes_before_the_request_is_whole_is_read():
    def refuse(listener):
        with listener.accept()[0] as accepted:
            accepted.recv(1000)
            accepted.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 3\r\n\r\nbig")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse, args=[listener], daemon=True).start()
        with client_of(f"http://127.0.0.1:{listener.getsockname()[1]}/v1/embeddings", model="m") as ours:
            failure(ours, EndpointError, "413: big", text="a" * 2**24)


@pytest.mark.parametrize("reply", [Raw([OK + b"Content-Length: 9999999\r\n\r\n", 600]), Stream(itertools.repeat(GOOD))])
def test_a_huge_reply_is_refused(reply, monkeypatch):
    monkeypatch.setattr(connection, "LARGEST_REPLY", 10_000)
    with scripted(reply) as server, client(server, True) as ours:
        failure(ours, EndpointError, "reply is larger than")


@pytest.mark.parametrize("reply", [SILENCE, Reply(b"", 429, {"Retry-After": 120})])
def test_closing_breaks_off_a_request_and_a_wait(reply):
    with scripted(reply) as server, ThreadPoolExecutor(1) as pool:
        with client(server, True) as ours:
            call = pool.submit(embed, ours)
            wait_until(lambda: server.requests)
        assert isinstance(call.exception(60), EndpointError)
        failure(ours, EndpointError, "closed")
    assert len(server.requests) == 1


def test_the_model_is_the_only_one_listed_and_is_asked_for_once():
    for models, fields in ((["only"], {"model": "only"}), (None, {}), (Reply({"data": None}), {})):
        with scripted(GOOD, models=models) as server, client(server, model=None) as ours:
            assert embed(ours) == embed(ours)
        assert server.requests[0].json == {"input": ["a"], **fields}
        assert [seen.path for seen in server.gets] == ["/v1/models"]
    with scripted(GOOD, models=["one", "two"]) as server, client(server, model=None) as ours:
        failure(ours, EndpointSetupError, r"engine.options.model to one: one, two")
