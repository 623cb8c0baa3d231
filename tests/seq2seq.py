"""Tiny encoder-decoder models, and transformers' own replies from them."""

import json
import string
from collections import Counter

import numpy as np
import torch
import transformers

POSITIONS = 48
CHARACTERS = string.ascii_letters + '.?{}[]":,'
#: Of unequal lengths, with two of one length, and one with no text.
SOURCES = ["Hi", "the cat sat", "the dog ran", "", "Où est la gare?", "What is the capital over there?", "x y", "No."]
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 3}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12, "decoder_start_token_id": 0}
BART = {"d_model": 32, "max_position_embeddings": POSITIONS, "init_std": 0.2, "decoder_start_token_id": 2}
BART |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
#: The settings of facebook/bart-large-cnn, with shorter lengths.
SUMMARISER = {"num_beams": 4, "early_stopping": True, "length_penalty": 2.0, "no_repeat_ngram_size": 3}
SUMMARISER |= {"min_length": 5, "max_length": 14, "forced_bos_token_id": 0, "forced_eos_token_id": 2}


def unigrams():
    letters = [(letter, -3.0) for letter in f"▁{CHARACTERS}"]
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁the", -1.0), *letters]
    return transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0)


def byte_pairs():
    words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *CHARACTERS, "th"]
    return transformers.RobertaTokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[("t", "h")])


def seq2seq_folder(folder, kind, tokenizer=None, **settings):
    """Its replies depend on the source."""
    is_t5 = "t5" in kind or kind == "switch_transformers"
    tokenizer = tokenizer or (unigrams() if is_t5 else byte_pairs())
    sizes = (T5 if is_t5 else BART) | settings
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight += 0.1 * torch.randn_like(weight)
            elif is_t5 and name.endswith((".o.weight", ".wo.weight", ".q.weight", "bias.weight")):
                weight *= 4
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_(std=0.3)[0, 2] = 2
    model.generation_config.forced_eos_token_id = None
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def with_settings(folder, **settings):
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


def common_tokens(folder, count):
    """Those that the most greedy replies hold after their start. As end tokens, they end rows at different steps."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    made = model.generate(**tokenizer(SOURCES, padding=True, return_tensors="pt"), num_beams=1, max_length=12).tolist()
    later = Counter(token for row in made for token in set(row[3:]) - set(row[:3]))
    return [token for token, _ in later.most_common(count)]


def from_transformers(folder, sources, cut_to=None, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    given = (tokenizer(each, return_tensors="pt", truncation=bool(cut_to), max_length=cut_to) for each in sources)
    made = (model.generate(**each, **settings)[0, 1:].tolist() for each in given)
    ends = np.ravel(model.generation_config.eos_token_id)
    return [tokenizer.decode(ids[: len(ids) - (ids[-1] in ends)], skip_special_tokens=True) for ids in made]
