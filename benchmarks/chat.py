"""Conversations: from a file to the first packed batch, and samples with images, against TRL.

Each start is a new process with an empty cache. Its clock starts after its imports.
"""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import numpy as np

import feedline as fl
from common import (
    DATA,
    IS_TINY,
    DifferentWorkError,
    as_images,
    photographs,
    race,
    record,
    sized,
    spread,
    subsampled,
)

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
CONVERSATIONS, LENGTH, ROUNDS = sized(100_000, 40), sized(4096, 512), sized(3, 1)
CORES = len(os.sched_getaffinity(0))
VISION_TOKENS = ["<image>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]


def template(name):
    import trl

    return (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()


def model_folder(root):
    """SmolLM2's tokenizer."""
    import huggingface_hub
    import transformers

    if IS_TINY:
        file = str(DATA / "text/tokenizer.json")
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_file=file, eos_token="<|im_end|>"
        )
        tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, template("smollm2")
        tokenizer.save_pretrained(root / "model")
        return root / "model"
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return shutil.copytree(
        huggingface_hub.snapshot_download(name, allow_patterns="*.json"), root / "model"
    )


def dialogues(count, rounds=3):
    """Sentences as questions, and paragraphs as answers: about 370 tokens in all."""
    rng = np.random.default_rng(0)
    questions, answers = (
        [
            line.strip()
            for line in (DATA / f"text/wikitext2_{name}.txt").read_text().split("\n")
            if line.strip()
        ]
        for name in ("test_sentences", "valid")
    )
    for _ in range(count):
        yield [
            {"role": role, "content": texts[rng.integers(len(texts))]}
            for _ in range(rng.integers(1, 1 + rounds))
            for role, texts in (("user", questions), ("assistant", answers))
        ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def summary(rows):
    """Of pairs of tokens and labels, however they are packed."""
    sums = np.zeros(4, np.int64)
    for tokens, labels in rows:
        tokens, labels = np.asarray(tokens), np.asarray(labels)
        sums += [len(tokens), tokens.sum(), (labels >= 0).sum(), labels.clip(0).sum()]
    return sums.tolist()


def start_feedline(file, model, _):
    began = time.perf_counter()
    rows = fl.sources.Packed(fl.sources.Table(file).prepare([fl.ops.Chat(model)]), LENGTH)
    with fl.Loader(fl.Pipeline(rows), 8) as loader:
        first = next(batches := loader.stream())
        seconds, every = (
            time.perf_counter() - began,
            [first, *itertools.islice(batches, len(loader) - 1)],
        )
    work = summary((b["tokens"][b["segments"] > 0], b["labels"]) for b in every)
    return seconds, work, work[0] / sum(each["tokens"].size for each in every)


def start_trl(file, model, processes):
    import datasets
    import transformers
    import trl

    datasets.disable_progress_bars()
    tiny = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    options = {"packing": True, "max_length": LENGTH, "assistant_only_loss": True, "use_cpu": True}
    arguments = trl.SFTConfig(f"{file}.out", dataset_num_proc=int(processes) or None, **options)
    network, kind = transformers.LlamaForCausalLM(tiny), trl.SFTTrainer
    began = time.perf_counter()
    data = datasets.Dataset.from_json(
        str(file), cache_dir=f"{os.environ['FEEDLINE_INDEX_DIR']}/trl"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    trainer = kind(network, arguments, train_dataset=data, processing_class=tokenizer)
    next(iter(trainer.get_train_dataloader()))
    seconds, rows = time.perf_counter() - began, trainer.train_dataset.with_format("numpy")
    work = summary((row["input_ids"], row["labels"]) for row in rows)
    return seconds, work, work[0] / (len(rows) * LENGTH)


def started(cache, function, *arguments):
    if IS_TINY:
        return function(*arguments)
    command = [sys.executable, __file__, function.__name__, *map(str, arguments)]
    variables = os.environ | {"FEEDLINE_INDEX_DIR": str(cache)}
    return json.loads(subprocess.check_output(command, env=variables).splitlines()[-1])


def starts(root, model, rounds):
    file = write_rows(
        root / "chats.jsonl", ({"messages": each} for each in dialogues(CONVERSATIONS))
    )
    contenders = {"Feedline": (start_feedline, 0), "TRL": (start_trl, sized(CORES, 0))}
    found = {name: ([], []) for name in contenders}
    for _, (name, (function, processes)) in itertools.product(range(rounds), contenders.items()):
        with tempfile.TemporaryDirectory(dir=root) as cache:
            for runs in found[name]:
                runs.append(started(cache, function, file, model, processes))
    works = {name: cold[0][1] for name, (cold, _) in found.items()}
    if works["Feedline"] != works["TRL"]:
        raise DifferentWorkError(f"their tokens or labels differ: {works}")
    size = f"{file.stat().st_size / 1e6:,.0f} MB, {works['TRL'][0]:,} tokens"
    print(f"\n{CONVERSATIONS:,} conversations ({size}) to the first batch of rows of {LENGTH:,}\n")
    print("| | Seconds | Seconds when opened again | Rows filled |\n|---|---|---|---|")
    for name, both in found.items():
        times = (spread([seconds for seconds, *_ in runs], "{:.1f}") for runs in both)
        print(f"| {name} |", *(f"{each} |" for each in times), f"{both[0][0][2]:.1%} |")
    ours, theirs = (statistics.median(run[0] for run in cold) for cold, _ in found.values())
    print(f"\nFeedline is {theirs / ours:.2f} times as fast", flush=True)


def processors(model):
    """Each with the options of Chat, and the ops before Normalize, that do its work."""
    import transformers

    def tokenizer():
        return transformers.AutoTokenizer.from_pretrained(model, extra_special_tokens=VISION_TOKENS)

    side, ops = sized(336, 28), fl.ops
    clip = transformers.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=side)
    llava = transformers.LlavaProcessor(
        clip, tokenizer(), 14, "default", template("llava_next"), num_additional_image_tokens=1
    )
    steps = [ops.Resize(side, interpolation="bicubic"), ops.CenterCrop(side, rounding="down")]
    yield (
        "LLaVA",
        llava,
        transformers.LlavaConfig(),
        {"image_tokens": (side // 14) ** 2, "image_token": "<image>"},
        steps,
    )
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
    qwen = transformers.Qwen2VLProcessor(images, tokenizer(), videos, template("qwen2_5_vl"))
    config = transformers.Qwen2VLConfig(image_token_id=qwen.image_token_id)
    yield "Qwen-VL", qwen, config, {"image_patch": 28}, []


class ModelInputs:
    """Feedline's side ends with the same tensors as the processor's."""

    def __init__(self, loader, config):
        self._loader, self._model = loader, types.SimpleNamespace(config=config)

    def __iter__(self):
        from feedline.huggingface import model_inputs

        return (model_inputs(batch, self._model) for batch in self._loader)


def tokens_and_pixels(batch):
    rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    grids, pixels = batch.get("image_grid_thw"), batch["pixel_values"]
    pixels = as_images(pixels) if grids is None else pixels.split(grids.prod(1).tolist())
    return {"tokens": [tokens[mask > 0] for tokens, mask in rows], "pixels": pixels}


def with_images(root, model):
    import datasets
    import torch
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    files, size = photographs(subsampled(DATA / "photos", root / "photos")), sized(16, 2)
    rows = [
        {"messages": each, "images": [str(files[n % len(files)][0])]}
        for n, each in enumerate(dialogues(sized(4096, 16), 1))
    ]
    source = fl.sources.Table(write_rows(root / "pictures.jsonl", rows))
    data = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    print(f"\nSamples/s with an image each, batch {size}, against TRL's collator\n")
    print("| Model | Feedline | datasets and torch | Ratio |\n|---|---|---|---|")
    torch.set_num_threads(1)
    fills = {}
    for name, processor, config, options, steps in processors(model):
        processor.save_pretrained(root / name)
        own, prepared = (
            processor.image_processor,
            source.prepare([fl.ops.Chat(root / name, **options)]),
        )
        pipeline = fl.Pipeline(prepared, [*steps, fl.ops.Normalize(own.image_mean, own.image_std)])
        collate, workers = DataCollatorForVisionLanguageModeling(processor), sized(CORES, 0)
        theirs = torch.utils.data.DataLoader(data, size, collate_fn=collate, num_workers=workers)
        with fl.Loader(pipeline, size, shuffle=False) as loader:
            ours, views = ModelInputs(loader, config), [tokens_and_pixels] * 2
            leads = race(name, ours, theirs, size, 40, ROUNDS, views)
        record("Conversations with images", name, "NumPy", "TRL", leads)
        with fl.Loader(fl.Pipeline(fl.sources.Packed(prepared, LENGTH)), 8) as packed:
            fills[name] = np.concatenate([each["segments"] > 0 for each in packed]).mean()
    for name, fill in fills.items():
        print(f"\nWith {name}'s images, rows of {LENGTH:,} are {fill:.1%} filled", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] in (["start_feedline"], ["start_trl"]):
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            folder = model_folder(Path(scratch))
            if "--images" not in sys.argv:
                starts(Path(scratch), folder, 1 if "--once" in sys.argv else ROUNDS)
            if "--starts" not in sys.argv:
                with_images(Path(scratch), folder)
