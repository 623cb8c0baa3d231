"""A model's tokenizer as one file and a few facts. transformers is asked once, and never imported again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pipeline.cache.digest import file_digest
from pipeline.cache.store import cached_fact, cached_folder, key_of
from pipeline.files import read_json, read_json_if_present, write_json
from pipeline.models.language import auto_tokenizer
from pipeline.models.model import Model
from pipeline.models.side_files import asset_names, names_in


@dataclass(frozen=True)
class TokenizerFacts:
    file: Path
    limit: int | None = None
    pad_id: int = 0
    #: The side that a long text is cut on.
    side: str = "right"
    pads_left: bool = False
    #: Whether `model_input_names` lists token_type_ids; None if no transformers file says.
    lists_types: bool | None = None
    #: `split_special_tokens`: whether a special token's spelling in a text is plain text.
    splits_special: bool = False
    #: `sanitize_control_tokens`, which does the same for the messages of a chat.
    sanitises_chats: bool = False
    special_ids: list[int] = field(default_factory=list)
    special_tokens: Mapping[str, Any] = field(default_factory=dict)
    chat_template: Any = None


def tokenizer_of(model: Model, settings: Mapping[str, Any] | None = None) -> TokenizerFacts:
    """The tokenizer that transformers builds from the model's files, with `settings` as its keyword arguments."""
    return model.finding(f"tokenizer {dict(settings or {})}", lambda: _tokenizer_of(model, settings))


def _tokenizer_of(model: Model, settings: Mapping[str, Any] | None) -> TokenizerFacts:
    assets = model.assets
    assert assets is not None
    if not (assets / "tokenizer_config.json").is_file() and not (assets / "config.json").is_file() and not settings:
        return TokenizerFacts(assets / "tokenizer.json")

    def fill(folder: Path) -> None:
        tokenizer = auto_tokenizer(model, **settings or {})
        (folder / "tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
        pad_id = read_json_if_present(assets / "config.json").get("pad_token_id")
        facts = {
            # An absurd number stands for "no limit".
            "limit": tokenizer.model_max_length if tokenizer.model_max_length < 1 << 30 else None,
            "pad_id": next((known for known in (tokenizer.pad_token_id, pad_id) if known is not None), 0),
            "side": tokenizer.truncation_side,
        }
        write_json(folder / "facts.json", facts | _call_settings(tokenizer))

    digests = {name: file_digest(assets / name) for name in asset_names(names_in(assets)) if "/" not in name}
    digests |= {name: file_digest(file) for name, file in model.task_files.items()}
    # Saved rows are filed under this folder's name, so it stays the same when more facts are kept.
    key = key_of("tokenizer", digests, version("transformers"), *[settings] * bool(settings))
    folder, _ = cached_folder("builds", key, fill)
    if "lists_types" not in (facts := read_json(folder / "facts.json")):
        facts |= cached_fact(key_of("call settings", key), lambda: _call_settings(auto_tokenizer(model)))
    return TokenizerFacts(folder / "tokenizer.json", **facts)


def _call_settings(tokenizer: Any) -> dict[str, Any]:
    """What transformers applies around the `tokenizers` file when it is called."""
    return {
        "pads_left": tokenizer.padding_side == "left",
        "lists_types": "token_type_ids" in tokenizer.model_input_names,
        "splits_special": bool(tokenizer.split_special_tokens),
        "sanitises_chats": bool(getattr(tokenizer, "sanitize_control_tokens", False)),
        "special_ids": tokenizer.all_special_ids,
        "special_tokens": tokenizer.special_tokens_map,
        "chat_template": tokenizer.chat_template,
    }
