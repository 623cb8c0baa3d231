"""Tiny encoder-decoder models, and transformers' own replies from them."""

import json
import string

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

POSITIONS = 48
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


def seq2seq_folder(folder, kind, **settings):
    """Its replies depend on the source, and end at different lengths."""
    is_t5 = "t5" in kind or kind == "switch_transformers"
    if is_t5:
        letters = [(letter, -3.0) for letter in f'▁{string.ascii_letters}.?{{}}[]":,']
        vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁the", -1.0), *letters]
        tokenizer = transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0)
    else:
        words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet()), "th"]
        tokenizer = transformers.RobertaTokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[("t", "h")])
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


def from_transformers(folder, sources, cut_to=None, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    given = (tokenizer(each, return_tensors="pt", truncation=bool(cut_to), max_length=cut_to) for each in sources)
    return [tokenizer.decode(model.generate(**each, **settings)[0], skip_special_tokens=True) for each in given]
