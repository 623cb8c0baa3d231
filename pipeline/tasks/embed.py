"""One vector for each text. For two texts in a row, `embed_pairs` takes over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from pipeline.config.schema import COUNT_RULE
from pipeline.data.dataset import TEXT_COLUMNS, Dataset
from pipeline.data.rows import Rows
from pipeline.errors import RequestError, suggest
from pipeline.files import read_json_if_present
from pipeline.models.formula import normalise
from pipeline.models.language import architecture_in, architecture_of, auto_tokenizer, config_of, has_tokenizer
from pipeline.models.model import Arrays, Format, Model, Part
from pipeline.models.onnx_file import describe_onnx
from pipeline.models.processing import Postprocess
from pipeline.models.reader import with_part, with_torch_signature
from pipeline.tasks import text_reference
from pipeline.tasks.base import RunFacts, Task
from pipeline.tasks.batches import Encoded, RowContent
from pipeline.tasks.chat_format import ChatFormat
from pipeline.tasks.image_requests import OF_IMAGES, TEXT_TOWERS, why_bare_graph
from pipeline.tasks.pooling import EMBEDDING_OUTPUTS, PROJECTED, SentenceVectors, default_pooling, read_modules
from pipeline.tasks.scoring import Scorer
from pipeline.tasks.sentence_files import SentenceFiles, lacking
from pipeline.tasks.similarity import check_labels, needs_a_pair, pair_in, reads_pairs
from pipeline.tasks.text import TOKENIZER_PARTS, TextEncoder, reads_text, text_tokenizer, with_token_types
from pipeline.tasks.tokenizer import TokenizerFacts


@dataclass
class Embed(Task):
    name = "embed"
    files = TOKENIZER_PARTS
    has_reference_rows = True
    takes_groups = True
    _has_seen_pairs = False

    max_length: int | None = field(default=None, metadata=COUNT_RULE)
    prompt: str | None = None
    prompt_name: str | None = None
    normalize: bool | None = None
    passage_prompt: str | None = None

    @classmethod
    def suits(cls, config: Mapping[str, Any]) -> bool:
        architecture = architecture_of(config)
        is_of_images = config.keys() & {*OF_IMAGES, "vision_config", "architecture"} and "vocab_size" not in config
        is_text = not is_of_images and not config.keys() & {"num_mel_bins", "conv_dim"}
        return architecture in TEXT_TOWERS or (is_text and _is_bare_encoder(architecture))

    def check_data(self, config: Mapping[str, Any], data: Dataset) -> None:
        self._has_seen_pairs = pair_in(data) is not None
        if self._has_seen_pairs:
            check_labels(data)
            return
        if data.label_column:
            raise needs_a_pair("data.label", data)
        self._check_one_column(data)

    def _check_one_column(self, data: Dataset) -> None:
        if data.group_column or self.passage_prompt is not None:
            raise needs_a_pair("data.group" if data.group_column else "task.passage_prompt", data)
        if len(data.chosen_columns or [data.main_column(TEXT_COLUMNS, "text")]) != 1:
            raise RequestError("The embed task takes one column, or two to compare. Set data.column to those.")

    @property
    def gives_similarity(self) -> bool:
        """Whether the data that `check_data` saw has two texts in a row."""
        return self._has_seen_pairs

    @classmethod
    def matches(cls, model: Model) -> bool:
        if _is_text_tower(model):
            return has_tokenizer(model)
        if not reads_text(model):
            return False
        if model.format is Format.ONNX:
            return any(output.name in EMBEDDING_OUTPUTS for output in describe_onnx(model.path).outputs)
        return model.headless or _is_bare_encoder(architecture_in(model.assets))

    @classmethod
    def applies(cls, model: Model, options: Mapping[str, Any], run: RunFacts | None) -> bool:
        is_asked_for = options.keys() & {option.name for option in fields(cls)}
        return not (run and _is_text_tower(model) and not is_asked_for and why_bare_graph(run))

    def for_run(self, model: Model, run: RunFacts) -> tuple[Task, Model]:
        from pipeline.tasks.embed_pairs import EmbedPairs

        if type(self) is Embed and reads_pairs(run):
            return EmbedPairs(*(getattr(self, option.name) for option in fields(self))).for_model(model)
        if not run.data and (run.config.data.group is not None or self.passage_prompt is not None):
            raise RequestError("data.group and task.passage_prompt are for rows of two texts. Set data.path.")
        return self.for_model(model)

    def for_model(self, model: Model) -> tuple[Task, Model]:
        if _is_text_tower(model):
            return self, with_part(model, Part.TEXT)
        is_text = model.format is Format.TRANSFORMERS and "input_ids" in {spec.name for spec in model.inputs}
        # A bare T5Model still has its decoder.
        if is_text and not model.headless and not (reads_text(model) and _is_bare_encoder(architecture_in(model.path))):
            model = with_torch_signature(replace(model, headless=True))
        return self, with_token_types(model)

    def prepare(self, model: Model, data: Dataset | None) -> None:
        if data:
            self._check_one_column(data)
        home = model.origin or model.assets
        files = SentenceFiles.read(home) if home else SentenceFiles()
        tokenizer = text_tokenizer(model, **files.tokenizer_settings)
        assert home is not None and model.assets is not None
        config = read_json_if_present(model.assets / "config.json")
        # With no modules.json, sentence-transformers uses any chat template that the tokenizer has.
        form = files.chat_form or ("auto" if tokenizer.chat_template and not files.has_modules else None)
        self.encoder = TextEncoder.of(
            model,
            data,
            self.max_length or files.limit,
            tokenizer,
            prompt=self._choose_prompt(files.settings),
            lowercase=files.lowercase,
            adds_special=files.adds_special,
            chat=ChatFormat.of(tokenizer, config.get("model_type", ""), form, files.chat_options) if form else None,
        )
        pads_left = files.padding_side == "left" if files.padding_side else tokenizer.pads_left
        # Padding on the left moves every token's position, unless positions are rotary.
        is_shifted = pads_left and not any(key.startswith("rope_") for key in config)
        if files.always_pads and (is_shifted or not self.encoder.can_pad):
            raise lacking(home, f"processing_kwargs with {files.always_pads} for a model whose answers padding changes")
        vectors = self._sentence_vectors(model, files)
        self.pooling, self.dimensions = vectors.pooling, vectors.dimensions
        if self.normalize and (self.dimensions or normalise in vectors.steps[:-1]):
            # The first release normalised sooner, so its saved rows must not serve.
            self.normalises_last = True
        outputs = [each.name for each in describe_onnx(model.path).outputs] if model.format is Format.ONNX else []
        if PROJECTED in outputs and len(outputs) > 1:
            # The first release read another output, so its saved rows must not serve.
            self.reads = PROJECTED
        self._postprocess = replace(vectors, hidden_tokens=self._prompt_length(tokenizer))

    def postprocess(self, model: Model) -> Postprocess | None:
        # A benchmark on noise is spared the tokenizer.
        home = model.origin or model.assets
        return self._postprocess or (self._sentence_vectors(model, SentenceFiles.read(home)) if home else None)

    def _sentence_vectors(self, model: Model, files: SentenceFiles) -> SentenceVectors:
        if files.has_modules and (home := model.origin or model.assets):
            pooling, steps = read_modules(home)
        else:
            pooling, steps = default_pooling(config_of(model)), []
        steps = [step for step in steps if not (step is normalise and self.normalize is False)]
        return SentenceVectors(pooling, steps, files.settings.get("truncate_dim"), bool(self.normalize))

    def row_content(self, rows: Rows) -> RowContent:
        return self.encoder.row_content(rows)

    def encode(self, rows: Rows) -> Encoded:
        return self.encoder.encode(rows)

    def scorer(self, data: Dataset, skip_unknown: bool) -> Scorer:
        if type(self).classes is Task.classes:
            raise needs_a_pair("data.label", data)
        return super().scorer(data, skip_unknown)

    def natural_rows(self) -> Rows:
        return self.encoder.natural_rows()

    def reference_rows(self) -> Rows:
        return self.encoder.reference_rows()

    def reference(self, model: Model, rows: Rows) -> dict[str, list[Any]] | None:
        if self.why_no_reference(model):
            return None
        texts, prompting = (
            rows.values(self.encoder.columns[0]),
            {"prompt": self.prompt, "prompt_name": self.prompt_name},
        )
        if model.part is Part.TEXT:
            return {"embedding": self._projected_features(model, texts)}
        return {"embedding": text_reference.embeddings(model, texts, self.max_length, self.normalize, **prompting)}

    def why_no_reference(self, model: Model) -> str:
        if why := text_reference.why_not(model, "transformers" if model.part else "sentence-transformers"):
            return why
        is_partial = any(model.path.glob("*sentence_*.json")) and not (model.path / "modules.json").is_file()
        return "sentence-transformers reads its other files only beside modules.json" if is_partial else ""

    def answer(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        assert isinstance(self._postprocess, SentenceVectors)
        # A subclass may have changed these since.
        now = replace(self._postprocess, pooling=self.pooling, dimensions=self.dimensions)
        return replace(now, normalize=bool(self.normalize))(feeds, outputs)

    def _projected_features(self, model: Model, texts: Sequence[str]) -> list[Any]:
        """Each text's vector from the whole of a model such as CLIP, and its own tokenizer."""
        import torch

        from pipeline.models.transformers_folder import load_transformers

        module: Any = load_transformers(replace(model, part=None)).module
        tokenizer, vectors = auto_tokenizer(model), list[Any]()
        settings = {"truncation": True, "max_length": self.encoder.limit, "return_token_type_ids": False}
        for text in texts:
            inputs = tokenizer(self.encoder.prompt + text, return_tensors="pt", **settings)
            with torch.no_grad():
                outputs = getattr(module, "get_text_features", module)(**inputs)
            vector = outputs.get("text_embeds", outputs.get("pooler_output"))
            vectors += (torch.nn.functional.normalize(vector) if self.normalize else vector).tolist()
        return vectors

    def _prompt_length(self, tokenizer: TokenizerFacts) -> int:
        """How many tokens at the start of a row are left out of the pooling."""
        if self.pooling.include_prompt or self.encoder.chat or not self.encoder.prompt:
            return 0
        ids, last_is_added = self.encoder.prompt_ids()
        ends_in_special = last_is_added or any(last in tokenizer.special_ids for last in ids[-1:])
        if ends_in_special != last_is_added:
            # The first release left this token out too, so its saved rows must not serve.
            self.pools_prompts_last_token = True
        return len(ids) - ends_in_special

    def _choose_prompt(self, settings: Mapping[str, Any]) -> str:
        prompts, name = settings.get("prompts") or {}, self.prompt_name or settings.get("default_prompt_name")
        if self.prompt is not None and self.prompt_name:
            raise RequestError("task.prompt and task.prompt_name are both set. Keep one.")
        if self.prompt is None and name and name not in prompts:
            raise RequestError(f"The model has no prompt '{name}'. {suggest(name, prompts)} Or write task.prompt.")
        return self.prompt if self.prompt is not None else str(prompts.get(name) or "")


def _is_text_tower(model: Model) -> bool:
    """Whether its texts are projected into the space of its images. sentence-transformers' pooling comes first."""
    is_whole = model.format is Format.TRANSFORMERS and not model.headless
    return is_whole and architecture_in(model.path) in TEXT_TOWERS


def _is_bare_encoder(architecture: str) -> bool:
    return not architecture or (architecture.endswith("Model") and "Head" not in architecture)
