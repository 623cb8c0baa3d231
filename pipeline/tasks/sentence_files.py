"""What a model's sentence-transformers files say about its input. A key that we neither obey nor know is refused."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from pipeline.errors import UnsupportedError
from pipeline.files import read_json, read_json_if_present

Keys = Mapping[str, Collection[Any] | None]
Check = Callable[[str, Keys, Mapping[str, Any]], None]

ANY = None
#: The keys of sentence_bert_config.json, each with the values that we can follow.
TRANSFORMER_KEYS: dict[str, Collection[Any] | None] = {
    **dict.fromkeys(("max_seq_length", "do_lower_case", "modality_config", "processing_kwargs"), ANY),
    **dict.fromkeys(("model_args", "tokenizer_args", "config_args"), ANY),
    **dict.fromkeys(("model_kwargs", "processor_kwargs", "config_kwargs"), ANY),
    "transformer_task": ["feature-extraction"],
    "module_output_name": ["token_embeddings"],
    "tokenizer_name_or_path": [None],
    # These change how it runs, or only `encode_query` and `encode_document`.
    **dict.fromkeys(("unpad_inputs", "backend", "query_length", "document_length", "query_expansion"), ANY),
}
MODALITY_KEYS: dict[str, Collection[Any]] = {
    "method": ["forward"],
    "method_output_name": ["last_hidden_state", ["last_hidden_state"]],
    "format": ["auto", "flat", "structured"],
}
#: Arguments of `from_pretrained` that change no answer at fp32.
HARMLESS_TO_LOAD = (
    *("trust_remote_code", "revision", "token", "cache_dir", "local_files_only", "subfolder", "use_cache"),
    *("dtype", "torch_dtype", "attn_implementation", "device_map", "low_cpu_mem_usage", "use_safetensors"),
    *("add_pooling_layer", "use_fast", "clean_up_tokenization_spaces"),
)
#: Arguments that are handed to the tokenizer.
TOKENIZER_KEYS = (
    *("add_bos_token", "add_eos_token", "bos_token", "eos_token", "pad_token", "truncation_side", "chat_template"),
    *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "add_prefix_space", "legacy", "fix_mistral_regex"),
    *("split_special_tokens", "model_input_names"),
)
#: What the tokenizer is called with, from `processing_kwargs`.
CALL_KEYS: dict[str, Collection[Any] | None] = {
    **dict.fromkeys(("max_length", "add_special_tokens", "padding", "padding_side", "pad_to_multiple_of"), ANY),
    "truncation": [True, "longest_first", "only_first"],
    "return_tensors": ANY,
}
#: Where a task follows other values than those above.
TASK_KEYS: dict[str, Keys] = {
    "embed": {},
    "rerank": {
        "transformer_task": ["sequence-classification"],
        "module_output_name": ["scores"],
        "method_output_name": ["logits", ["logits"]],
        "truncation": [True, "longest_first"],
        "add_special_tokens": [True],
    },
}
#: The options of a chat template that go to the tokenizer.
SIZE_KEYS = ("padding", "truncation", "max_length", "return_tensors")


@dataclass(frozen=True)
class SentenceFiles:
    #: config_sentence_transformers.json: the prompts and `truncate_dim`.
    settings: Mapping[str, Any] = field(default_factory=dict)
    #: Whether modules.json lists the model's steps. If not, they follow from its architecture.
    has_modules: bool = False
    limit: int | None = None
    #: `max_seq_length`, over which other keys take precedence.
    plain_limit: int | None = None
    lowercase: bool = False
    tokenizer_settings: Mapping[str, Any] = field(default_factory=dict)
    adds_special: bool = True
    #: The key that asks for padding even in a row that is alone, if any, and the side if it is set.
    always_pads: str | None = None
    padding_side: str | None = None
    #: The `format` of messages, where modality_config has texts go through the chat template.
    chat_form: str | None = None
    chat_options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, home: Path) -> Self:
        settings = read_json_if_present(file := home / "config_sentence_transformers.json")
        if settings.get("model_type") == "CrossEncoder":
            # sentence-transformers embeds with its bare transformer.
            return cls()
        check_keys(file, "", {"model_type": ["SentenceTransformer"]}, settings, others=True)
        return cls.of_transformer(home, settings, "embed")

    @classmethod
    def of_transformer(cls, home: Path, settings: Mapping[str, Any], task: str) -> Self:
        """What sentence_bert_config.json says, as far as this task can follow it."""
        file = next(iter(sorted(home.glob("sentence_*_config.json"))), home)
        config = read_json(file) if file != home else {}

        def check(prefix: str, known: Keys, given: Mapping[str, Any]) -> None:
            own = {key: values for key, values in TASK_KEYS[task].items() if key in known}
            check_keys(file, prefix, {**known, **own}, given, task=task)

        check("", TRANSFORMER_KEYS, config)

        def arguments(old: str, new: str, obeyed: Collection[str] = ()) -> dict[str, Any]:
            name = old if old in config else new
            check(f"{name}.", dict.fromkeys((*HARMLESS_TO_LOAD, *obeyed)), given := config.get(name) or {})
            return given

        arguments("model_args", "model_kwargs")
        arguments("config_args", "config_kwargs")
        loading = arguments("tokenizer_args", "processor_kwargs", (*TOKENIZER_KEYS, "model_max_length", "padding_side"))
        chat_form = _chat_form(check, config.get("modality_config"), partial(lacking, file, task=task))
        call, chat_options = _call(check, config.get("processing_kwargs") or {}, chat_form is not None)
        widened = {"padding": call.get("padding") == "max_length", "pad_to_multiple_of": call.get("pad_to_multiple_of")}
        return cls(
            settings,
            has_modules=(home / "modules.json").is_file(),
            limit=call.get("max_length") or loading.get("model_max_length") or config.get("max_seq_length"),
            plain_limit=config.get("max_seq_length"),
            lowercase=bool(config.get("do_lower_case")),
            tokenizer_settings={key: value for key, value in loading.items() if key in TOKENIZER_KEYS},
            adds_special=call.get("add_special_tokens", True),
            always_pads=next((key for key, is_set in widened.items() if is_set), None),
            padding_side=call.get("padding_side") or loading.get("padding_side"),
            chat_form=chat_form,
            chat_options=chat_options,
        )


def check_keys(
    file: Path, prefix: str, known: Keys, given: Mapping[str, Any], others: bool = False, task: str = "embed"
) -> None:
    """Refuse a value that `known` does not list, and unless `others` are harmless, a key that it lacks."""
    for key, value in given.items():
        allowed = known.get(key, ANY if others else ())
        if allowed is not None and value not in allowed:
            raise lacking(file, f"{prefix}{key}={value!r:.80}", task)


def lacking(where: Path, what: str, task: str = "embed") -> UnsupportedError:
    return UnsupportedError(f"{where} declares {what}, which the {task} task lacks. Use task=tensors.")


def _chat_form(check: Check, modalities: Mapping[str, Any] | None, refusal: Callable[[str], Exception]) -> str | None:
    if modalities is None:
        return None
    # Where there are both, a text becomes a message.
    used = "message" if "message" in modalities else "text"
    if used not in modalities:
        raise refusal(f"a modality_config of only {', '.join(modalities)}")
    check(f"modality_config.{used}.", MODALITY_KEYS, modalities[used])
    return modalities[used].get("format", "auto") if used == "message" else None


def _call(check: Check, given: Mapping[str, Any], is_chat: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of the tokenizer's call, and those of the chat template."""
    chat = dict(given.get("chat_template") or {}) if is_chat else {}
    sections = {name: given.get(name) or {} for name in (("common", "text") if is_chat else ("text", "common"))}
    sections["chat_template"] = {key: chat.pop(key) for key in SIZE_KEYS if key in chat}
    for name, section in sections.items():
        check(f"processing_kwargs.{name}.", CALL_KEYS, section)
    return {key: value for section in sections.values() for key, value in section.items()}, chat
