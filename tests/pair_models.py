"""Tiny random classifiers of pairs."""

from pathlib import Path

import torch
import transformers

from tests.differential.text_models import ARCHITECTURES, LIMIT, roberta

NLI = {0: "contradiction", 1: "neutral", 2: "entailment"}
BART = {"d_model": 16, "max_position_embeddings": LIMIT, "init_std": 0.3} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}


def encoder_decoder(kind, folder="model"):
    make, sizes = ARCHITECTURES["t5"] if kind == "t5" else (roberta, BART)
    tokenizer = make()
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "eos")}
    names = {"id2label": NLI, "label2id": {name: index for index, name in NLI.items()}}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), decoder_start_token_id=ids["eos_token_id"], **ids, **sizes, **names
    )
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder).absolute()
