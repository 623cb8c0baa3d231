"""OpenAI's completions and chat, streamed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.engines.endpoint.client import Client, Request
from pipeline.engines.endpoint.events import events
from pipeline.engines.endpoint.failures import EndpointError, EndpointSetupError, Fault
from pipeline.engines.endpoint.replies import Reply, whole_text

#: The reasons that end a whole answer. The last two are text-generation-inference's names for the first.
FINISHED = {"stop": "stop", "length": "length", "eos_token": "stop", "stop_sequence": "stop"}
#: vLLM's reasons for an answer that it gave up on.
GIVEN_UP = ("abort", "error")


@dataclass(frozen=True)
class Generated:
    text: str
    #: `stop` or `length`.
    finish_reason: str
    #: The `perf_counter` time of each chunk that held text or reasoning. A chunk may hold several tokens.
    chunk_times: tuple[float, ...]
    #: The server's own counts, if it gave them.
    prompt_tokens: int | None
    completion_tokens: int | None


def completion(client: Client, prompt: str | Sequence[int], **fields: Any) -> Request[Generated]:
    """`fields` are the protocol's own, such as `max_tokens`. One that is None is left out."""
    return _request(client, {"prompt": prompt if isinstance(prompt, str) else list(prompt), **fields})


def chat(client: Client, messages: Sequence[Mapping[str, Any]], **fields: Any) -> Request[Generated]:
    return _request(client, {"messages": [dict(message) for message in messages], **fields})


def _request(client: Client, own: Mapping[str, Any]) -> Request[Generated]:
    fields = client.fields({**own, "stream": True}, defaults={"stream_options": {"include_usage": True}})
    if fields.get("n", 1) != 1:
        raise EndpointSetupError("A row has one answer. Remove n from engine.options.body.")
    return Request(json.dumps(fields).encode(), _read)


def _read(reply: Reply) -> Generated:
    if reply.headers.get_content_type() != "text/event-stream":
        reply.json()
        raise ValueError("it is not a stream of events")
    texts, times, reason, usage = [], [], None, dict[str, Any]()
    for event in events(reply.pieces):
        if event.is_error:
            raise reply.error_inside(event.data)
        if event.data.strip() == b"[DONE]":
            break
        chunk = reply.parse(event.data)
        # Only the last counts hold: Ollama sends zeros before them.
        usage = chunk.get("usage") or usage
        for choice in (chunk.get("choices") if "usage" in chunk else chunk["choices"]) or ():
            if choice.get("index"):
                raise ValueError("it has more than one answer")
            delta = choice.get("delta") or {}
            if delta.get("refusal"):
                raise EndpointError("The model refused to answer.", Fault.ROWS)
            text = delta.get("content") or choice.get("text") or ""
            if text or delta.get("reasoning_content") or delta.get("reasoning"):
                if reason:
                    raise ValueError("it goes on after its finish reason")
                texts.append(text)
                times.append(event.time_s)
            reason = choice.get("finish_reason") or reason
    counts = _count(usage, "prompt_tokens"), _count(usage, "completion_tokens")
    return Generated(whole_text("".join(texts)), _finish(reason, reply), tuple(times), *counts)


def _finish(reason: str | None, reply: Reply) -> str:
    """Only a finish reason shows that the answer is whole: vLLM sends [DONE] after a failure too."""
    if reason is None:
        raise EndpointError("The stream ended before the answer did: it has no finish reason.", Fault.CONNECTION)
    if reason not in FINISHED:
        fault = Fault.SERVER if reason in GIVEN_UP else Fault.ROWS
        raise EndpointError(f"The server cut the answer short, for the reason '{reply.quote(reason)}'.", fault)
    return FINISHED[reason]


def _count(usage: Mapping[str, Any], name: str) -> int | None:
    if (count := usage.get(name)) is not None and (type(count) is not int or not 0 <= count < 2**31):
        raise ValueError(f"its {name} is no count")
    # A server that does not count sends zeros.
    return count if usage.get("prompt_tokens") or usage.get("completion_tokens") else None
