"""Small real language models."""

import string

import numpy as np

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('No tools here') }}{% endif %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
LETTERS = [*"▁", *string.ascii_letters, *".,:"]
WORDS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *LETTERS, "th", "the", "▁the", "in", "er"]
CONTEXT = 128
#: Of unequal lengths, and two of one length.
PROMPTS = ["Hi", "the cat sat", "the dog ran", "Où est la gare? 東京", "What is the capital of the land over there?"]
ANY_QUALITY = {"min_agreement": 0, "max_perplexity_ratio": 1e9}


def llama_folder(folder, template=TEMPLATE, kind="llama", **settings):
    """Its weights are large, so that each token depends on all before it. It ends a reply at `</s>` or `x`."""
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    ids = {"bos_token_id": 1, "eos_token_id": [2, WORDS.index("x")], "pad_token_id": 2}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(WORDS),
        num_hidden_layers=2,
        max_position_embeddings=CONTEXT,
        initializer_range=0.15,
        **sizes,
        **ids,
        **settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Mostly letters, and now and then a byte that is no whole character.
        model.lm_head.weight[:259] *= 0.45
    model.save_pretrained(folder)
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("i", "n"), ("e", "r")]
    tokenizer = transformers.LlamaTokenizer({word: n for n, word in enumerate(WORDS)}, merges, add_bos_token=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def tiny_gguf(path, architecture="llama", **split):
    """One layer of seeded weights, and the same words."""
    import gguf

    width, random = 64, np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, architecture, **split)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(width)
    writer.add_block_count(1)
    writer.add_feed_forward_length(width)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_causal_attention(architecture == "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(WORDS)
    writer.add_token_scores([float(len(word)) for word in WORDS])
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * (len(WORDS) - 259)]
    )
    writer.add_chat_template(TEMPLATE)
    square = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    for name in ["token_embd", "output", *(f"blk.0.{name}" for name in square)]:
        weight = random.normal(0, 0.15, (width if "blk" in name else len(WORDS), width)).astype(np.float32)
        weight[:259] *= 0.1 if name == "output" else 1
        writer.add_tensor(f"{name}.weight", weight)
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def from_transformers(folder, prompts, count, chat=True):
    """Each prompt alone, through transformers' own `generate`. Returns the texts."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    texts = []
    for prompt in prompts:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True) if chat else tokenizer(prompt)
        ids = torch.tensor([encoded["input_ids"]])
        new = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        new = new[0, ids.shape[1] :].tolist()
        has_ended = new[-1] in np.atleast_1d(model.generation_config.eos_token_id)
        texts.append(tokenizer.decode(new[:-1] if has_ended else new, skip_special_tokens=True))
    return texts
