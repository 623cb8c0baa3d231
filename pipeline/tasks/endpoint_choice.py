"""From the task that was asked for, any local model and the URL, to the task that talks to the server."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeline.bundled import is_bundled
from pipeline.data.listing import Wants
from pipeline.engines.endpoint.options import Options, Protocol
from pipeline.errors import RequestError, UnsupportedError
from pipeline.generation.vocabulary import vocabulary_of
from pipeline.models.model import Format, Model
from pipeline.tasks.auto import AutoTask
from pipeline.tasks.base import RunFacts, Task
from pipeline.tasks.embed import Embed
from pipeline.tasks.endpoint import EndpointTask
from pipeline.tasks.endpoint_embed import EndpointEmbed
from pipeline.tasks.endpoint_generate import EndpointGenerate
from pipeline.tasks.endpoint_rows import EndpointRows
from pipeline.tasks.endpoint_transcribe import EndpointTranscribe
from pipeline.tasks.generate import Generate
from pipeline.tasks.transcribe import Transcribe

#: For each of OpenAI's protocols, the local task and the one that stands in for it.
OPENAI: dict[Protocol | None, tuple[type[Task], type[EndpointTask]]] = {
    Protocol.EMBEDDINGS: (Embed, EndpointEmbed),
    Protocol.CHAT: (Generate, EndpointGenerate),
    Protocol.COMPLETIONS: (Generate, EndpointGenerate),
    Protocol.TRANSCRIPTIONS: (Transcribe, EndpointTranscribe),
}


class EndpointChoice:
    """Takes the place of the config's task until the model, or the lack of one, is known."""

    def __init__(self, asked: Any, server: Options, has_model: bool) -> None:
        if server.protocol in OPENAI and isinstance(asked, AutoTask):
            asked = asked.make(OPENAI[server.protocol][0])
        self.asked, self._server, self._has_model = asked, server, has_model
        self.files, self.follows_the_model = asked.files, asked.follows_the_model and has_model

    def wants(self, model: Model | None = None) -> Wants:
        return self.asked.wants(model) if self.follows_the_model else self.asked.wants()  # type: ignore[no-any-return]

    def for_run(self, model: Model, run: RunFacts) -> tuple[Task, Model]:
        local = None if isinstance(self.asked, AutoTask) else self.asked
        if model.format is Format.NONE:
            model = replace(model, name=self._server.model or self._server.url)
        else:
            local, model = self.asked.for_run(model, run)
        protocol = self._server.protocol or _protocol_for(local, model)
        wanted, kind = OPENAI.get(protocol, (None, EndpointRows))
        if wanted and not (local and local.name == wanted.name and is_bundled(type(local))):
            raise UnsupportedError(f"The server's {protocol} is for task={wanted.name}. Set that, or use another URL.")
        task = kind(local, protocol, model)
        task.files = local.files if local else ()  # type: ignore[misc]
        # For /invocations, the options say how the local model is to answer, and the gate holds the server to that.
        if wanted or not task.has_model:
            _refuse_unsent(task, run.config.task)
        is_a_query = run.config.job.get("scenario") == "multi_stream"
        if not (task.usual_batch or is_a_query or run.config.batch_size in ("auto", 1)):
            raise UnsupportedError(
                f"A request for {protocol} holds one row. Remove batch_size, and set streams to send several at once."
            )
        return task.for_run(model, run)


def _protocol_for(local: Any, model: Model) -> Protocol:
    if local is None:
        raise RequestError(
            "engine.options.url does not show what the server is to do. Set task=embed, generate or transcribe, or "
            "give the whole path, such as /v1/embeddings or /invocations."
        )
    if local.name != "generate":
        return {"embed": Protocol.EMBEDDINGS, "transcribe": Protocol.TRANSCRIPTIONS}.get(local.name, Protocol.MLFLOW)
    is_local = model.format is not Format.NONE
    is_chat = vocabulary_of(model).uses_chat(local.chat, local.system) if is_local else local.chat is not False
    return Protocol.CHAT if is_chat else Protocol.COMPLETIONS


def _refuse_unsent(task: EndpointTask, options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        is_set = value is not None and value != getattr(type(task.local), key, None)
        is_for_the_gate = key == "ignore_settings" and task.has_model
        if is_set and key not in ("_target_", *task.obeys) and not is_for_the_gate:
            raise UnsupportedError(
                f"task.{key} cannot be sent: the {task.protocol} protocol has no such field. Remove it. "
                "A field of this server's own goes in engine.options.body."
            )
