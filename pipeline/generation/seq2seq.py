"""The generation settings that only an encoder-decoder model obeys: its first token, its length and its beams."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from pipeline.errors import UnsupportedError
from pipeline.generation.options import Options

WITHOUT_BEAMS = "To generate without beams, set {}ignore_settings=[num_beams]."


@dataclass(frozen=True)
class Seq2SeqSettings:
    """The names and the defaults are those of transformers' `GenerationConfig`."""

    decoder_start_token_id: int
    max_new_tokens: int | None = None
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    renormalize_logits: bool = False
    num_beam_groups: int = 1

    @classmethod
    def of(cls, stated: Mapping[str, Any], name: str) -> Self:
        own = {each.name: stated[each.name] for each in fields(cls) if each.name in stated}
        start = own.setdefault("decoder_start_token_id", stated.get("bos_token_id"))
        if not isinstance(start, int):
            raise UnsupportedError(
                f"{name} has decoder_start_token_id={start}, so its replies have no one token to start from. "
                "Set it in generation_config.json."
            )
        if "max_length" in stated:
            # It counts the start token.
            own.setdefault("max_new_tokens", max(1, stated["max_length"] - 1))
        return cls(**own)

    def beams(self, options: Options, prefix: str = "") -> int:
        """How many beams to search with. Raises if the options rule the model's own out."""
        if self.num_beams <= 1 or "num_beams" in options.ignore_settings:
            return 1
        clashes = {
            f"its num_beam_groups={self.num_beam_groups}": self.num_beam_groups > 1,
            f"{prefix}temperature": options.temperature,
            f"{prefix}json_schema": options.is_constrained,
        }
        if clash := next((what for what, is_on in clashes.items() if is_on), None):
            raise UnsupportedError(
                f"The model's generation settings have num_beams={self.num_beams}, and beams cannot be searched with "
                f"{clash}. {WITHOUT_BEAMS.format(prefix)}"
            )
        return self.num_beams
