"""From a language model to what an engine decodes with, verified."""

import logging
from collections.abc import Callable
from dataclasses import fields, replace

from pipeline.build.build import Build
from pipeline.build.decoder.answers import with_gated_answers
from pipeline.build.decoder.gate import Cases, continuations, judge, own_replies
from pipeline.build.decoder.graph import DecoderBuild
from pipeline.build.decoder.seq2seq import Seq2SeqBuild, settings_of
from pipeline.build.inputs import sequence_limit
from pipeline.build.samples import Samples
from pipeline.cache.store import cached_fact, key_of
from pipeline.config.schema import ParityConfig
from pipeline.devices.device import Device
from pipeline.engines.base import Target
from pipeline.engines.ggml import GgmlEngine
from pipeline.engines.torch import TorchEngine
from pipeline.errors import RequestError
from pipeline.generation.vocabulary import vocabulary_of
from pipeline.models.language import sliding_window
from pipeline.models.model import Format, Model
from pipeline.models.seq2seq import is_seq2seq, positions_of

log = logging.getLogger(__name__)

#: The context length of a model that states no limit.
DEFAULT_CONTEXT = 8192
#: A build that passes the gate with perplexity this many times the source's still gets a warning.
NOTABLE_RATIO = 1.1


def context_of(model: Model, asked: int | None, key: str) -> int:
    """The most tokens in a prompt and its reply together, or in the source of an encoder-decoder model."""
    own = positions_of(model, "encoder") if is_seq2seq(model) else sequence_limit(model.inputs)
    if asked and own and asked > own:
        raise RequestError(f"{key} is {asked:,}, but {model.name} has positions for {own:,} tokens. Lower it.")
    return asked or own or DEFAULT_CONTEXT


def convert_decoder(build: Build, limits: ParityConfig, samples: Callable[[], Samples] | None = None) -> DecoderBuild:
    """Convert the source model that `build` names, and pass it through the gate, with `samples` if there are any."""
    source, engine, target = build.model, build.engine, build.target
    context = context_of(source, engine.context_limit(), "engine.options.n_ctx")
    parts = {part.name: getattr(build, part.name) for part in fields(build)}
    plain = DecoderBuild(**parts, vocabulary=vocabulary_of(source), context=context)
    model, cache_hit = engine.for_decoding(source, target)
    built = replace(plain, model=model, cache_hit=cache_hit)

    window = sliding_window(source)
    if window and window < context and not _keeps_the_window(built):
        dropped = f"{engine.name} drops the sliding window of {source.name}"
        log.warning("%s, so the context ends at %d tokens, where they still agree.", dropped, window)
        built = replace(built, context=window)
    reference = _reference(plain)
    return with_gated_answers(_gated(built, reference, continuations(built), limits), reference, samples, limits)


def convert_seq2seq(build: Build, limits: ParityConfig, samples: Callable[[], Samples] | None = None) -> DecoderBuild:
    """The same for an encoder-decoder model."""
    source, words = build.model, vocabulary_of(build.model)
    parts = {part.name: getattr(build, part.name) for part in fields(build)}
    plain = Seq2SeqBuild(
        **parts, vocabulary=words, context=context_of(source, None, ""), reply_limit=reply_limit(source)
    )
    model, cache_hit = build.engine.for_seq2seq(source, settings_of(words).decoder_start_token_id, build.target)
    reference = _reference(plain)
    assert reference
    cases = own_replies(reference, plain.reply_limit)
    built = _gated(replace(plain, model=model, cache_hit=cache_hit), reference, cases, limits)
    return with_gated_answers(built, reference, samples, limits)


def reply_limit(model: Model) -> int:
    """The most tokens in an encoder-decoder model's reply. Its last token is not fed back, so it needs no position."""
    return positions_of(model, "decoder") or DEFAULT_CONTEXT


def _gated(built: DecoderBuild, reference: DecoderBuild | None, cases: Cases, limits: ParityConfig) -> DecoderBuild:
    engine, target = built.engine, built.target
    quality, operators = judge(built, reference, cases)
    what = f"{built.model.name} on {engine.name} at {target.precision}"
    if operators:
        operators.enforce(what, target.device, engine.strict)
    quality.enforce(limits, target.precision, what)
    if (ratio := quality.perplexity_ratio or 1) > NOTABLE_RATIO:
        log.warning(
            f"Quality is lower: {what} has {ratio - 1:.0%} more perplexity than its source, and differs on "
            f"{1 - (quality.agreement or 0):.0%} of next tokens."
        )
    return replace(built, quality=quality, operators=operators)


def _keeps_the_window(build: DecoderBuild) -> bool:
    """Whether the build still has its sliding window, which the gate's passages are too short to show."""
    return cached_fact(key_of("window", build.identity()), lambda: build.engine.keeps_the_window(build.model))


def _reference(plain: DecoderBuild) -> DecoderBuild | None:
    """The source at fp32 on the CPU. A GGUF file that runs as it is has none."""
    is_gguf = plain.model.format is Format.GGUF
    if is_gguf and plain.target.precision == plain.model.precision:
        return None
    engine = GgmlEngine() if is_gguf else TorchEngine()
    return replace(plain, engine=engine, target=Target(Device.cpu(), "fp32", plain.target.threads))
