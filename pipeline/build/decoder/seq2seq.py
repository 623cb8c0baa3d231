"""An encoder-decoder model that is ready to generate, and the finished build that opens it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from pipeline.build.decoder.graph import DecoderBuild, DecoderGraph
from pipeline.build.graph import Graph
from pipeline.engines.base import Target
from pipeline.engines.likelihood import Candidates
from pipeline.engines.seq2seq import Seq2SeqDecoder
from pipeline.errors import RequestError
from pipeline.generation.beams import BeamRules, Ids
from pipeline.generation.logits import Logits
from pipeline.generation.model_settings import in_force
from pipeline.generation.options import Choose, Options, as_tuple, likeliest
from pipeline.generation.reply import CONTEXT, LENGTH, Reply
from pipeline.generation.seq2seq import Seq2SeqSettings
from pipeline.generation.vocabulary import Vocabulary


def settings_of(vocabulary: Vocabulary) -> Seq2SeqSettings:
    assert vocabulary.seq2seq
    return vocabulary.seq2seq


def require_positions(tokens: int, context: int, fix: str = "") -> None:
    if tokens > context:
        raise RequestError(f"it has {tokens:,} tokens, and the model reads at most {context:,}{fix}")


def _after_the_first(choose: Choose) -> Choose:
    """`choose`, but for each row's first token, which is forced and is no part of the text that a grammar holds."""
    begun: set[int] = set()

    def choose_later(row: int, logits: Logits) -> int:
        if row in begun:
            return choose(row, logits)
        begun.add(row)
        return likeliest(logits)

    return choose_later


class Seq2SeqGraph(DecoderGraph):
    """The prompt is the source. It has all of `context`, and the reply has room of its own."""

    reply_limit: int

    def _checked_options(self, max_new_tokens: int | None, given: dict[str, Any]) -> Options:
        search = settings_of(self.vocabulary)
        count = search.max_new_tokens if max_new_tokens is None else max_new_tokens
        search.beams(checked := super()._checked_options(count, given))
        return checked

    def _require_fit(self, prompt_tokens: int) -> None:
        require_positions(prompt_tokens, self.context)

    def complete(self, prompts: Sequence[Sequence[int]], options: Options, numbers: Sequence[int]) -> list[Reply]:
        replies, settings = super().complete(prompts, options, numbers), in_force(self.vocabulary.settings, options)
        for reply in replies:
            if "forced_eos_token_id" in settings and len(reply.ids) == min(options.max_new_tokens, self.reply_limit):
                # The end was forced on it.
                reply.finish_reason = LENGTH if options.max_new_tokens <= self.reply_limit else CONTEXT
            if "forced_bos_token_id" in settings and options.is_constrained:
                del reply.ids[0]
        return replies

    def score(self, prompts: Sequence[Sequence[int]], replies: Candidates) -> list[list[float]]:
        """Each reply follows the token that the model begins with: its forced one, or its tokenizer's <s>."""
        words = self.vocabulary
        first = as_tuple(words.settings.get("forced_bos_token_id")) or words.opening_ids()
        return super().score(prompts, [[[*first, *reply] for reply in each] for each in replies])

    def reply_room(self, prompt: Sequence[int]) -> int:
        return self.reply_limit

    def _processed(
        self, choose: Choose | None, settings: Mapping[str, Any], prompts: Sequence[Sequence[int]], count: int
    ) -> Choose | None:
        """Penalties, bans and lengths see the start token and the reply, and nothing of the source."""
        start = [settings_of(self.vocabulary).decoder_start_token_id]
        if choose and "forced_bos_token_id" in settings:
            choose = _after_the_first(choose)
        return super()._processed(choose, settings, [start] * len(prompts), count)

    def _grow(
        self, replies: Sequence[Reply], prompts: Sequence[Sequence[int]], options: Options, numbers: Sequence[int]
    ) -> Iterator[None]:
        search, end_ids = settings_of(self.vocabulary), self.vocabulary.end_ids
        if search.beams(options) == 1:
            yield from super()._grow(replies, prompts, options, numbers)
            return

        def is_whole(ids: Ids) -> bool:
            if not options.stop:
                return ids[-1] in end_ids
            reply = self._reply_to((), options)
            reply.ids += ids[:-1]
            reply.add(ids[-1])
            return reply.finish_reason is not None

        count = min(options.max_new_tokens, self.reply_limit)
        rules = BeamRules(search, in_force(self.vocabulary.settings, options), count, end_ids, is_whole)
        with self._explaining(prompts):
            found = cast(Seq2SeqDecoder, self._idle_decoder()).search(prompts, rules)
        for reply, ids in zip(replies, found, strict=True):
            for token in ids:
                reply.add(token)
                yield


@dataclass(frozen=True, kw_only=True)
class Seq2SeqBuild(DecoderBuild):
    #: The most tokens in a reply.
    reply_limit: int

    def open(self, metadata: Any = None) -> DecoderGraph:
        return self._graphs(self.target, 1, metadata)[0]

    def open_streams(self, count: int) -> list[Graph]:
        return list(self._graphs(self._share(count), count))

    def _graphs(self, target: Target, count: int, metadata: Any = None) -> list[Seq2SeqGraph]:
        words, graphs = self.vocabulary, []
        start_id = settings_of(words).decoder_start_token_id
        for decoder in self.engine.open_seq2seq(self.model, start_id, words.end_ids, target, count):
            graphs.append(Seq2SeqGraph(decoder, words, self.context, target, self.engine.name, metadata))
            graphs[-1].reply_limit = self.reply_limit
        return graphs
