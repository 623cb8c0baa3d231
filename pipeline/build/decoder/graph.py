"""A language model that is ready to generate, and the finished build that opens it."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from numpy.typing import ArrayLike

from pipeline.build.build import Build
from pipeline.build.decoder.in_flight import Entry, RowsInFlight
from pipeline.build.graph import Graph
from pipeline.engines.base import Target
from pipeline.engines.decoder import Decoder, Request, Steps
from pipeline.engines.likelihood import Candidates, Logits
from pipeline.engines.running_batch import Row
from pipeline.engines.slots import Slots
from pipeline.errors import PipelineError, RequestError, RunError, brief
from pipeline.generation.logits import with_settings
from pipeline.generation.model_settings import in_force, require_obeyed
from pipeline.generation.options import Choose, Options, as_tuple, draws_of
from pipeline.generation.reply import Reply, Token
from pipeline.generation.vocabulary import Prompt, Vocabulary
from pipeline.models.model import SEQUENCE, Arrays, TensorSpec

#: What a prompt and its finished reply become.
ResultOf = Callable[[Sequence[int], Reply], Any]


class DecoderGraph(Graph):
    def __init__(
        self, decoder: Decoder, vocabulary: Vocabulary, context: int, target: Target, engine: str, metadata: Any = None
    ) -> None:
        self._session = None
        self._decoder: Decoder | None = decoder
        self._steps: Steps | None = None
        self.in_flight = RowsInFlight(engine)
        self.vocabulary = vocabulary
        #: The most tokens in a prompt and its reply together.
        self.context = context
        self.inputs = (TensorSpec("prompt", "int64", (SEQUENCE,), vocabulary.size, context),)
        self._outputs = (TensorSpec("token", "int64", (), vocabulary.size),)
        self.device, self.precision, self.threads = target.device, target.precision, decoder.threads or target.threads
        self.operators = decoder.operators
        self.placement = dict(decoder.placement or (self.operators.counts(target.device) if self.operators else {}))
        self.engine, self.metadata = engine, metadata

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        *,
        chat: bool | None = None,
        system: str | None = None,
        **options: Any,
    ) -> Iterator[Token]:
        checked = self._checked_options(max_new_tokens, options)
        chat = self.vocabulary.uses_chat(chat, system)
        try:
            ids = self.vocabulary.prompt_ids(prompt, chat, system)
            self._require_fit(len(ids))
        except RequestError as problem:
            raise RequestError(f"Cannot use the prompt: {problem}.") from problem
        return self._tokens(ids, checked)

    def _checked_options(self, max_new_tokens: int | None, given: dict[str, Any]) -> Options:
        return self._with_own_stops(Options.of(max_new_tokens=max_new_tokens, **given))

    def _require_fit(self, prompt_tokens: int) -> None:
        require_room(prompt_tokens, self.context)

    def complete(self, prompts: Sequence[Sequence[int]], options: Options, numbers: Sequence[int]) -> list[Reply]:
        """Generate a batch of whole replies. The context must leave all prompts the same number of new tokens."""
        options = self._with_own_stops(options)
        replies = [self._reply_to(prompt, options) for prompt in prompts]
        with self.in_flight.paused():
            for _ in self._grow(replies, prompts, options, numbers):
                pass
        return replies

    @cached_property
    def batches_continuously(self) -> bool:
        """Whether it can `start` rows."""
        return self._open_decoder().slots() is not None

    def entries(
        self, prompts: Sequence[Sequence[int]], options: Options, numbers: Sequence[int], result: ResultOf
    ) -> list[Entry]:
        """The rows of `complete`, to `start`. Each has its own count."""
        options = self._with_own_stops(options)
        choose, settings = options.chooser(numbers), in_force(self.vocabulary.settings, options)

        def entry(at: int, prompt: Sequence[int]) -> Entry:
            reply, count = self._reply_to(prompt, options), min(options.max_new_tokens, self.reply_room(prompt))

            def add(token: int) -> str | None:
                reply.add(token)
                return reply.finish_reason

            plain = choose and partial(_as_row, choose, at)
            own = self._processed(plain, settings, [prompt], count)
            row = Row(prompt, count, own and partial(own, 0), draw=draws_of(choose, at) if own is plain else None)
            return Entry(row, add, partial(result, prompt, reply))

        return [entry(at, prompt) for at, prompt in enumerate(prompts)]

    def start(self, entries: Sequence[Entry], most_rows: int, budget: int = sys.maxsize) -> None:
        """Add rows to those in flight, from any thread. `budget` bounds the cache, in tokens."""
        self.in_flight.add(entries, most_rows, budget, self._slots)

    def run_together(self, entries: Sequence[Entry]) -> list[Any]:
        """Start the rows as one batch, and wait for their results."""
        try:
            self.start(entries, len(entries))
            return [entry.future.result() for entry in entries]
        finally:
            for entry in entries:
                entry.future.cancel()

    def score(self, prompts: Sequence[Sequence[int]], replies: Candidates) -> list[list[float]]:
        """For each prompt, the log-probability of each of its candidate replies. No generation setting applies."""
        with self._explaining(prompts), self.in_flight.paused():
            return self._idle_decoder().score(prompts, replies)

    def reply_room(self, prompt: Sequence[int]) -> int:
        """The most tokens in a reply to this prompt."""
        return self.context - len(prompt)

    def steps(self, request: Request) -> Steps:
        """The engine's bare stream, for timing. It ends any earlier one, since they would share a cache."""
        with self.in_flight.paused():
            self._steps = self._idle_decoder().stream(request)
            return self._steps

    def checked_steps(self, request: Request) -> Steps:
        with self._explaining(request.prompts), closing(steps := self.steps(request)):
            yield from steps

    def bind(self, feeds: Mapping[str, ArrayLike]) -> Callable[[], Arrays]:
        raise RequestError("This graph generates text, and takes no tensors. Call graph.generate(prompt).")

    @property
    def compile_s(self) -> float | None:
        return self._decoder.compile_s if self._decoder else None

    def device_bytes(self) -> int | None:
        return self._decoder.device_bytes() if self._decoder else None

    def close(self) -> None:
        self.in_flight.finish()
        with self.in_flight.paused():
            self._end_steps()
            if self._decoder:
                self._decoder.close()
                self._decoder = None

    @contextmanager
    def _explaining(self, prompts: Sequence[Sequence[int]]) -> Iterator[None]:
        try:
            yield
        except PipelineError:
            raise
        except Exception as error:
            size = f"{len(prompts)} prompts of up to {max(map(len, prompts))} tokens"
            raise RunError(f"{self.engine} failed on {size}: {type(error).__name__}: {brief(error)}.") from error

    def _open_decoder(self) -> Decoder:
        if not self._decoder:
            raise RequestError("This graph is closed. Build it again.")
        return self._decoder

    def _idle_decoder(self) -> Decoder:
        self._end_steps()
        return self._open_decoder()

    def _slots(self) -> Slots:
        slots = self._idle_decoder().slots()
        assert slots is not None
        return slots

    def _end_steps(self) -> None:
        if self._steps:
            self._steps.close()
            self._steps = None

    def _with_own_stops(self, options: Options) -> Options:
        """The options with the model's `stop_strings` added. Raises if it has a setting that cannot be obeyed."""
        require_obeyed(settings := in_force(self.vocabulary.settings, options))
        return replace(options, stop=(*options.stop, *filter(None, as_tuple(settings.get("stop_strings")))))

    def _reply_to(self, prompt: Sequence[int], options: Options) -> Reply:
        return Reply(self.vocabulary, options.stop, options.max_new_tokens, self.reply_room(prompt))

    def _processed(
        self, choose: Choose | None, settings: Mapping[str, Any], prompts: Sequence[Sequence[int]], count: int
    ) -> Choose | None:
        return with_settings(choose, settings, prompts, count, self.vocabulary.end_ids)

    def _tokens(self, ids: list[int], options: Options) -> Iterator[Token]:
        reply, given = self._reply_to(ids, options), 0
        for _ in self._grow([reply], [ids], options, [0]):
            text = reply.text[given:]
            given += len(text)
            yield Token.of(text, reply.ids[-1], reply.finish_reason)

    def _grow(
        self, replies: Sequence[Reply], prompts: Sequence[Sequence[int]], options: Options, numbers: Sequence[int]
    ) -> Iterator[None]:
        count = min(options.max_new_tokens, *map(self.reply_room, prompts))
        settings = in_force(self.vocabulary.settings, options)
        request = Request(prompts, count, self._processed(options.chooser(numbers), settings, prompts, count))
        with closing(self.checked_steps(request)) as steps:
            for step in steps:
                for row in step.keys() - request.finished:
                    replies[row].add(step[row])
                    if replies[row].finish_reason:
                        request.finished.add(row)
                yield
                if len(request.finished) == len(replies):
                    return
        raise RunError("This reply was cut short: its graph was closed, or began another. Read one reply at a time.")


@dataclass(frozen=True, kw_only=True)
class DecoderBuild(Build):
    vocabulary: Vocabulary
    #: The most tokens in a prompt and its reply together.
    context: int

    @property
    def prepares_each_shape(self) -> bool:
        return False

    def limits(self) -> dict[str, int]:
        return {"context": self.context}

    def open(self, metadata: Any = None) -> DecoderGraph:
        return self._decoder_graph(self.target, metadata)

    def open_streams(self, count: int) -> list[Graph]:
        return [self._decoder_graph(self._share(count)) for _ in range(count)]

    def _decoder_graph(self, target: Target, metadata: Any = None) -> DecoderGraph:
        decoder = self.engine.open_decoder(self.model, target)
        return DecoderGraph(decoder, self.vocabulary, self.context, target, self.engine.name, metadata)


def _as_row(choose: Choose, row: int, _: int, logits: Logits) -> int:
    return choose(row, logits)


def require_room(tokens: int, context: int) -> None:
    if tokens >= context:
        raise RequestError(f"it has {tokens:,} tokens, which leaves no room for a reply in a context of {context:,}")
