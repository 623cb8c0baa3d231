"""What `gpu.py` compares with, each in a fresh process. A clock covers the work alone, after a warm-up."""

import itertools
import statistics
import time

import numpy as np
from distinct import column_of

from pipeline.devices.cpu import usable_cores
from pipeline.sources.hub import HubSource

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 128, 32


def folder_of(repo):
    return str(HubSource(repo=repo).load().path)


def timed(work, *arguments, **options):
    start = time.perf_counter()
    result = work(*arguments, **options)
    return time.perf_counter() - start, result


def token_feeds(rows, tokens):
    ids = np.random.default_rng(0).integers(1000, 30000, (rows, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def embed(data, answers, rounds):
    """sentence-transformers at fp16 and its best batch size, and then its tokenizer and its model alone."""
    import torch
    from sentence_transformers import SentenceTransformer

    texts, model = column_of(data), SentenceTransformer(folder_of(MINILM), device="cuda").half()
    trial = texts[: len(texts) // 12]
    model.encode(trial[:4096], batch_size=512)
    best = min((128, 256, 512, 1024, 2048), key=lambda size: timed(model.encode, trial, batch_size=size)[0])
    runs = [timed(model.encode, texts, batch_size=best) for _ in range(rounds)]
    np.save(answers, runs[-1][1])
    tokenizer = model.tokenizer.backend_tokenizer
    tokenizer.no_padding()
    tokenizer_s, encoded = timed(lambda: [each.ids for each in tokenizer.encode_batch_fast(texts)])
    encoded.sort(key=len)
    batches = [
        torch.tensor(rows, device="cuda")
        for _, alike in itertools.groupby(encoded, len)
        for whole in [list(alike)]
        for rows in (whole[start : start + 4096] for start in range(0, len(whole), 4096))
    ]

    @torch.inference_mode()
    def model_alone():
        for ids in batches:
            model[0].auto_model(ids)
        torch.cuda.synchronize()

    return {
        "rows_per_s": [len(texts) / seconds for seconds, _ in runs],
        "batch_size": best,
        "tokenizer_rows_per_s": len(texts) / tokenizer_s,
        "model_rows_per_s": len(texts) / min(timed(model_alone)[0] for _ in range(2)),
    }


class Photos:
    """ResNet-50's own preparation, in the calls of Pillow and torch that torchvision's transforms make."""

    def __init__(self, paths, processor):
        import torch

        self.paths, self.side = paths, processor.size["shortest_edge"]
        self.short = int(self.side / processor.crop_pct)
        self.mean, self.std = (
            torch.tensor(each)[:, None, None] for each in (processor.image_mean, processor.image_std)
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import torch
        from PIL import Image

        image = Image.open(self.paths[index]).convert("RGB")
        image = image.resize([self.short * side // min(image.size) for side in image.size], Image.BICUBIC)
        left, top = ((side - self.side) // 2 for side in image.size)
        pixels = torch.from_numpy(np.array(image.crop((left, top, left + self.side, top + self.side))))
        return pixels.permute(2, 0, 1).contiguous().float().div_(255).sub_(self.mean).div_(self.std)


def images(data, answers, rounds):
    import torch
    import transformers

    folder, paths = folder_of(RESNET), column_of(data)
    model = transformers.AutoModelForImageClassification.from_pretrained(folder).eval().half().to("cuda")
    processor = transformers.AutoImageProcessor.from_pretrained(folder)

    @torch.inference_mode()
    def classify(paths):
        loader = torch.utils.data.DataLoader(Photos(paths, processor), 64, num_workers=usable_cores(), pin_memory=True)
        best = [model(batch.to("cuda", non_blocking=True).half()).logits.argmax(dim=1) for batch in loader]
        return [model.config.id2label[index] for index in torch.cat(best).tolist()]

    classify(paths[: 128 + len(paths) % 64])
    runs = [timed(classify, paths) for _ in range(rounds)]
    np.save(answers, runs[-1][1])
    return {"rows_per_s": [len(paths) / seconds for seconds, _ in runs]}


def one_row(tokens):
    """The p50 of transformers at fp16, in ms, from NumPy arrays to a normalised vector."""
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(folder_of(MINILM)).eval().half().to("cuda")
    feeds = token_feeds(1, tokens)

    @torch.inference_mode()
    def call():
        outputs = model(**{name: torch.from_numpy(array).to("cuda") for name, array in feeds.items()})
        return torch.nn.functional.normalize(outputs.last_hidden_state.float().mean(1)).cpu().numpy()

    return statistics.median([timed(call)[0] for _ in range(300)][50:]) * 1000


def decode(batch_sizes, rounds):
    """The tokens a second of transformers' `generate` at bf16, after the first token."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(SMOLLM2), dtype=torch.bfloat16).to("cuda")

    def rate(rows):
        ids, ticks = torch.from_numpy(token_feeds(rows, PROMPT_TOKENS)["input_ids"]).to("cuda"), []

        def never(ids, scores, **_):
            ticks.append(time.perf_counter())
            return torch.zeros(rows, dtype=torch.bool, device="cuda")

        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, stopping_criteria=[never], **lengths)
        return rows * (len(ticks) - 1) / (ticks[-1] - ticks[0])

    return {f"tokens_per_s_at_{rows}": [rate(rows) for _ in range(rounds + 1)][1:] for rows in batch_sizes}


def clocks(engine_name, graphs, turns):
    """Our p50 over that of CUDA events, in alternating turns on one open graph of MiniLM."""
    import torch

    import pipeline
    from pipeline.engines.table import engines_for
    from pipeline.jobs.timing import TimingPlan, time_calls

    device, (engine,) = pipeline.Device.cuda(), engines_for(engine_name)
    builder = pipeline.GraphBuilder(engine.with_cuda_graphs(device) if graphs else engine).use_device(device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def by_events(call):
        start.record()
        call()
        # The runtimes have streams of their own, and work that a call left running on one must count.
        torch.cuda.synchronize()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    found = {}
    with builder.build(HubSource(repo=MINILM).load()).open() as graph:
        for rows in (1, 32):
            call, pairs = graph.bind(token_feeds(rows, 128)), []
            for _ in range(turns + 1):
                ours = time_calls([call], TimingPlan(0.05, 0, 5, 100_000))
                pairs.append((statistics.median(ours) / 1e6, statistics.median(by_events(call) for _ in ours)))
            ratios = sorted(ours / events for ours, events in pairs[1:])
            found[f"batch_{rows}"] = {
                "p50_ms": statistics.median(ours for ours, _ in pairs[1:]),
                "ratio": [ratios[0], statistics.median(ratios), ratios[-1]],
            }
    return found
