"""Replies from transformers' own tokenizer, chat template and `generate`, for the reference check."""

import warnings
from collections.abc import Sequence
from typing import Any

from pipeline.generation.options import Options, as_tuple
from pipeline.models.language import any_tokenizer
from pipeline.models.model import Model
from pipeline.models.seq2seq import positions_of

#: Rounding can decide between two tokens whose scores are this close.
TIED_WITHIN = 1e-3


def reference_replies(
    model: Model, prompts: Sequence[Any], options: Options, context: int, end_ids: Sequence[int]
) -> list[str | None]:
    """The reply to each text or list of messages. None where it has no room, or where two tokens tie."""
    import torch

    from pipeline.models.transformers_folder import load_transformers

    module: Any = load_transformers(model).module
    tokenizer, settings = any_tokenizer(model), module.generation_config
    # With no end token of its own, `generate` would write on past the tokenizer's.
    ends = as_tuple(settings.eos_token_id) or end_ids
    changes = dict.fromkeys([*options.ignore_settings, "max_length", "max_time", "num_return_sequences"])
    changes |= {"do_sample": False, "eos_token_id": list(ends) or None}
    if options.repetition_penalty:
        changes |= {"repetition_penalty": float(options.repetition_penalty)}
    vars(settings).update({key: value for key, value in changes.items() if hasattr(settings, key)})

    is_seq2seq = module.config.is_encoder_decoder

    def reply(prompt: Any) -> str | None:
        is_text = isinstance(prompt, str)
        ids = (tokenizer(prompt) if is_text else tokenizer.apply_chat_template(prompt, add_generation_prompt=True))[
            "input_ids"
        ]
        room = (positions_of(model, "decoder") or options.max_new_tokens) if is_seq2seq else context - len(ids)
        if (count := min(options.max_new_tokens, room)) < 1 or len(ids) > context:
            return None
        given = torch.tensor([ids])
        wanted = {"max_new_tokens": count, "output_scores": True, "return_dict_in_generate": True}
        # The class's own, since a trusted custom_generate replaces the object's.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Unfeasible length constraints")
            made = type(module).generate(
                module, given, attention_mask=torch.ones_like(given), tokenizer=tokenizer, **wanted
            )
        best, second = torch.cat(made.scores).topk(2).values.T
        if (settings.num_beams or 1) == 1 and not (best - second > TIED_WITHIN).all():
            return None
        new = made.sequences[0, 1 if is_seq2seq else len(ids) :].tolist()
        return str(tokenizer.decode(new[:-1] if new[-1] in ends else new, skip_special_tokens=True))

    return list(map(reply, prompts))
