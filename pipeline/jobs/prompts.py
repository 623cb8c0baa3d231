"""The requests that a benchmark of generation makes: all of one length, and the same for every engine."""

from dataclasses import replace
from typing import Any

from pipeline.build.inputs import DEFAULT_SEQUENCE_LENGTH
from pipeline.build.text_build import TextBuild
from pipeline.errors import RequestError
from pipeline.generation.options import Options
from pipeline.generation.passages import fixed_prompts, passages
from pipeline.runs.context import RunContext
from pipeline.tasks.generate import Generate

NEW_TOKENS = 32
DISTINCT_BATCHES = 8
MOST_TOKENS_AT_ONCE = 1 << 22


def lengths(context: RunContext, task: Generate) -> tuple[int, int]:
    """Of the prompt and of the reply. The defaults shrink to fit a small context."""
    asked = context.config.data.sequence_length
    new = task.max_new_tokens or max(1, min(NEW_TOKENS, task.context - asked if asked else task.context // 2))
    prompt = asked or max(1, min(DEFAULT_SEQUENCE_LENGTH, task.context - new))
    if prompt + new > task.context:
        raise RequestError(
            f"A prompt of {prompt:,} tokens and a reply of {new:,} do not fit in a context of {task.context:,}. "
            "Lower data.sequence_length or task.max_new_tokens."
        )
    if (total := (prompt + new) * (context.number("batch_size") or 1)) > MOST_TOKENS_AT_ONCE:
        raise RequestError(
            f"A batch would hold {total:,} tokens, and the limit is {MOST_TOKENS_AT_ONCE:,}. Lower batch_size."
        )
    return prompt, new


def timed_requests(context: RunContext, task: Generate, batch_size: int) -> tuple[list[Any], Options]:
    build, data, (length, new) = context.build, context.data, lengths(context, task)
    assert isinstance(build, TextBuild)
    texts = task.texts(next(data.windows())) if data else passages()
    prompts = fixed_prompts(build.vocabulary, texts, length, batch_size * DISTINCT_BATCHES)
    context.record.data.update({} if data else {"source": "built-in"}, prompt_tokens=length, output_tokens=new)
    batches = [prompts[start : start + batch_size] for start in range(0, len(prompts), batch_size)]
    return batches, replace(task.options, max_new_tokens=new)
