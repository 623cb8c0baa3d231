"""OpenAI's transcriptions."""

import json
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from urllib3 import encode_multipart_formdata

from pipeline.engines.endpoint.client import Client, Request
from pipeline.engines.endpoint.replies import Reply, whole_text


@dataclass(frozen=True)
class Transcript:
    text: str
    #: As the server spells it, such as `en` or `english`. Most tell it only with timestamps.
    language: str | None
    #: Each has `start`, `end` and `text`.
    segments: list[dict[str, Any]] | None


def request(
    client: Client, audio: bytes, filename: str = "audio.wav", language: str | None = None, timestamps: bool = False
) -> Request[Transcript]:
    """`audio` is a whole file. Servers tell its format from the end of `filename`."""
    own = {"language": language, "response_format": "verbose_json" if timestamps else None}
    form: list[tuple[str, Any]] = []
    for name, value in client.fields(own, defaults={"response_format": "json"}).items():
        parts = [(f"{name.removesuffix('[]')}[]", item) for item in value] if type(value) is list else [(name, value)]
        form += [(key, item if isinstance(item, str) else json.dumps(item)) for key, item in parts]
    body, content_type = encode_multipart_formdata([*form, ("file", (filename, audio))])
    return Request(body, partial(_read, timestamps), content_type)


def _read(timestamps: bool, reply: Reply) -> Transcript:
    found = reply.json()
    text, language = _text(found), found.get("language")
    segments = [_segment(segment) for segment in found["segments"]] if timestamps else None
    return Transcript(text, whole_text(language) if language else None, segments)


def _segment(segment: Any) -> dict[str, Any]:
    start, end = float(segment["start"]), float(segment["end"])
    if not math.isfinite(start + end):
        raise ValueError("a segment's time is no finite number")
    return {"start": start, "end": end, "text": _text(segment)}


def _text(holder: Any) -> str:
    if not isinstance(holder["text"], str):
        raise ValueError("its text is no string")
    return whole_text(holder["text"]).strip()
