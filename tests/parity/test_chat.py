"""Conversations against Transformers' tokenizers and processors, and against TRL's trainers."""

import copy
import datetime
import json
import re
import types
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from chats import SPECIAL, dialogue, many, model_folder, table, turn
from direct import make, sound
from hub_models import SMOL, T5, auto_tokenizer, folder_of
from support import ROOT, encode, picture, shared, torchrun, write_files

pytestmark = pytest.mark.slow
ops = fl.ops
CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "F", "parameters": PARAMETERS}}
]
THOUGHTFUL = [
    each | {"reasoning_content": "So"} if n % 2 else each
    for n, each in enumerate(dialogue(*"ABCD"))
]
ROWS = [
    {"messages": dialogue("Hi", "Hello.")},
    {"messages": dialogue("Hi", "<table> Hi", "Hi", "Café 🦊")},
    {"messages": [turn("system", "Be good"), *dialogue("Hi", "Hello.", "More")]},
    {"messages": THOUGHTFUL, "chat_template_kwargs": {"enable_thinking": True}},
    {"messages": dialogue(*"ABCD"), "chat_template_kwargs": {"enable_thinking": False}},
    {
        "messages": [
            turn("user", "Hi"),
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", "Sunny", tool_call_id=CALL["id"], name="f"),
            turn("assistant", "It is."),
        ],
        "tools": TOOLS,
    },
]


def templates():
    return Path(pytest.importorskip("trl").__file__).parent / "chat_templates"


def theirs(tokenizer, row, template=None, as_parts=False):
    """The tokens, and the labels by the template's marks."""
    messages = row["messages"]
    if as_parts:
        messages = [
            each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages
        ]
    made = tokenizer.apply_chat_template(
        messages,
        tools=row.get("tools"),
        chat_template=template,
        return_assistant_tokens_mask=True,
        **row.get("chat_template_kwargs", {}),
    )
    return made["input_ids"], np.where(made["assistant_masks"], made["input_ids"], -100).tolist()


def test_every_template_gives_its_own_tokens_and_the_labels_of_its_twin(tmp_path, monkeypatch):
    clock = types.SimpleNamespace(now=lambda: datetime.datetime(2024, 7, 26))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    jinja2, source, compared = pytest.importorskip("jinja2"), table(tmp_path, ROWS), 0
    folder = model_folder(
        tmp_path, special=[*SPECIAL, "<|user|>"], bos_token="<s>", eos_token="</s>"
    )
    # As in Qwen's own tokenizer, whose twins count on it.
    document = json.loads((folder / "tokenizer.json").read_text())
    document["model"]["vocab"]["ĊĊ"] = len(document["model"]["vocab"])
    document["model"]["merges"].append(["Ċ", "Ċ"])
    document["pre_tokenizer"]["use_regex"] = False
    (folder / "tokenizer.json").write_text(json.dumps(document))
    tokenizer, twins = auto_tokenizer(folder), sorted(templates().glob("*_training.jinja"))
    for twin in twins:
        stock = twin.with_name(twin.name.replace("_training", ""))
        as_parts = twin.name.startswith(("idefics", "llava", "smolvlm"))
        for path in twin, stock:
            got, failures = make(source, [ops.Chat(folder, template=path)])
            for row, sample_id in enumerate(got[".ids"]):
                tokens, labels = (got[name][row].tolist() for name in ("tokens", "labels"))
                own, _ = theirs(tokenizer, ROWS[sample_id], path.read_text(), as_parts)
                assert tokens == own, (path.name, sample_id)
                expected = theirs(tokenizer, ROWS[sample_id], twin.read_text(), as_parts)
                if tokens == expected[0]:  # Some twins write another text.
                    assert labels == expected[1], (path.name, sample_id)
                    compared += path == stock
            for sample_id, reason in failures.items():
                if "would leave out its tool calls" not in reason:
                    with pytest.raises(jinja2.TemplateError):
                        theirs(tokenizer, ROWS[sample_id], path.read_text(), as_parts)
    assert len(twins) > 80 and compared > 4 * len(twins)


@pytest.mark.parametrize(("name", "template"), [(SMOL, "smollm2"), (T5, "mistral"), (T5, "phi3")])
def test_real_conversations_under_real_tokenizers(tmp_path, name, template):
    folder, stored = folder_of(name), json.loads(shared("chat/tool_calls.json").read_text())
    texts = ([each["value"] for each in row["conversations"]] for row in stored)
    rows = [{"messages": dialogue(*each)} for each in texts]
    own = None if name == SMOL else templates() / f"{template}.jinja"
    got = sound(table(tmp_path, rows), [ops.Chat(folder, template=own)])
    twin = (templates() / f"{template}_training.jinja").read_text()
    for row, tokens, labels in zip(rows, got["tokens"], got["labels"], strict=True):
        assert (tokens.tolist(), labels.tolist()) == theirs(auto_tokenizer(folder), row, twin)


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """A tiny model's folder, with SmolLM2's template."""
    import torch
    import transformers

    folder = model_folder(
        tmp_path_factory.mktemp("smol"), (templates() / "smollm2.jinja").read_text()
    )
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=300, num_hidden_layers=1, initializer_range=0.3, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def losses_of(kind, config, model, data, root, stop=None, resumes=False, ours=None, **arguments):
    import transformers

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, _, state, control, **__):
            if state.global_step == stop:
                control.should_save = control.should_training_stop = True

    given = {
        "use_cpu": True,
        "bf16": False,
        "logging_steps": 1,
        "learning_rate": 0.01,
        "report_to": [],
    }
    given |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 4}
    given |= {"train_sampling_strategy": "sequential"}
    given |= {"disable_tqdm": True, "per_device_eval_batch_size": 5}
    options = {} if ours is None else {"loader_options": ours}
    trainer = kind(
        model,
        args=config(root, **given | arguments),
        train_dataset=data,
        callbacks=[Stop],
        **options,
    )
    trainer.train(resume_from_checkpoint=resumes)
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    return [*losses, trainer.evaluate(data)["eval_loss"]]


def pairs_of(rows):
    return [
        {
            "prompt": one["messages"][:-1],
            "chosen": one["messages"][-1:],
            "rejected": other["messages"][1:2],
        }
        for one, other in zip(rows, rows[::-1], strict=True)
    ]


@pytest.mark.parametrize("form", ["messages", "completion", "text", "pairs"])
def test_trls_trainers_have_the_losses_of_their_own_data_through_a_resume(
    tmp_path, smol, server, form
):
    import datasets
    import trl

    from feedline import huggingface

    rows, method = many(22, longest=12), "DPO" if form == "pairs" else "SFT"
    if form == "text":
        rows = [
            dict(zip(("prompt", "completion"), (m["content"] for m in r["messages"]), strict=False))
            for r in rows
        ]
    elif form != "messages":
        rows = pairs_of(rows)
    if form == "completion":
        rows = [{"prompt": each["prompt"], "completion": each["chosen"]} for each in rows]
    config, arguments = (
        getattr(trl, f"{method}Config"),
        {"assistant_only_loss": True} if form == "messages" else {},
    )
    own = (
        getattr(trl, f"{method}Trainer"),
        config,
        smol,
        datasets.Dataset.from_list(rows),
        tmp_path / "a",
    )
    pipeline = fl.Pipeline(table(tmp_path, rows), [ops.Chat(smol)])
    ours = getattr(huggingface, f"{method}Trainer"), config, smol, pipeline, tmp_path / "b"
    losses_of(*ours, stop=2, ours={"address": server.address}, **arguments)
    resumed = losses_of(*ours, resumes=True, ours={"address": server.address}, **arguments)
    np.testing.assert_allclose(resumed, losses_of(*own, **arguments), rtol=1e-4)


@pytest.mark.parametrize("name", ["Trainer", "SFTTrainer"])
def test_packing_changes_no_loss_in_a_trainer(tmp_path, smol, server, name):
    import transformers
    import trl

    from feedline import huggingface

    source, found = table(tmp_path, many(12, longest=12)).prepare([ops.Chat(smol)]), []
    config = transformers.TrainingArguments if name == "Trainer" else trl.SFTConfig
    whole = {"per_device_train_batch_size": 12, "per_device_eval_batch_size": 16, "max_steps": 2}
    for data, more in (
        (source, {}),
        (fl.sources.Packed(source, 200), {}),
        (source, {"padding_free": True}),
    ):
        model = transformers.AutoModelForCausalLM.from_pretrained(smol)
        given = getattr(huggingface, name), config, model, data, tmp_path / "out"
        found.append(losses_of(*given, ours={"address": server.address, **more}, **whole))
    np.testing.assert_allclose(found[1:], [found[0]] * 2, rtol=1e-4)


def test_arguments_that_would_do_nothing_to_a_pipeline_are_refused(tmp_path, smol, server):
    import trl

    from feedline.huggingface import SFTTrainer

    pipeline = fl.Pipeline(table(tmp_path, many(4)), [ops.Chat(smol)])
    for name, value in ("packing", True), ("max_length", 8):
        given = SFTTrainer, trl.SFTConfig, smol, pipeline, tmp_path
        with pytest.raises(fl.SpecError, match=f"{name}={value}"):
            losses_of(*given, ours={"address": server.address}, **{name: value})


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_the_examples_learn_on_two_ranks(tmp_path, smol, server, name):
    table(tmp_path, many(30) if name == "sft" else pairs_of(many(30)))
    flags = "--model", smol, "--output", tmp_path / "out", "--length=400", "--steps=30"
    script = ROOT / f"examples/{name}.py", tmp_path / "a.jsonl"
    printed = torchrun(2, *script, *flags, FEEDLINE_ADDRESS=server.address)
    first, *_, last = map(float, re.findall(r"'loss': '?([\d.]+)", printed))
    assert last < first


def _llava(transformers, tokenizer, text):
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
    processor = transformers.LlavaProcessor(
        images, tokenizer, 14, "default", num_additional_image_tokens=1
    )
    vision = {"image_size": 56, "patch_size": 14, "hidden_size": 16, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "num_hidden_layers": 2, **vision},
        text_config={"model_type": "llama", **text},
        image_token_index=processor.image_token_id,
    )
    steps = [ops.Resize(56, interpolation="bicubic"), ops.CenterCrop(56, rounding="down")]
    return (
        processor,
        transformers.LlavaForConditionalGeneration(config),
        {"image_tokens": 16},
        steps,
    )


def _qwen(transformers, tokenizer, text):
    images = transformers.Qwen2VLImageProcessor(max_pixels=28 * 28 * 12)
    processor = transformers.Qwen2VLProcessor(
        images, tokenizer, transformers.Qwen2VLVideoProcessor()
    )
    config = transformers.Qwen2VLConfig(
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2},
        text_config={
            "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]},
            **text,
        },
        image_token_id=processor.image_token_id,
    )
    return processor, transformers.Qwen2VLForConditionalGeneration(config), {"image_patch": 28}, []


@pytest.mark.parametrize(("build", "template"), [(_llava, "llava_next"), (_qwen, "qwen2_5_vl")])
def test_images_give_the_processors_inputs_and_the_same_loss_when_packed(
    tmp_path, load, build, template
):
    import torch
    import transformers
    from PIL import Image

    from feedline.huggingface import model_inputs

    special = [*SPECIAL, "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    folder = model_folder(
        tmp_path, None, [each for each in special if build is _qwen or "_pad" not in each]
    )
    text = {"vocab_size": 300, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    torch.manual_seed(0)
    processor, model, options, steps = build(
        transformers, copy.deepcopy(auto_tokenizer(folder)), text
    )
    processor.chat_template = (templates() / f"{template}.jinja").read_text()
    processor.save_pretrained(folder)
    sizes, rows = [(70, 45), (20, 31), (333, 201), (98, 70), (59, 56)], []
    write_files(
        tmp_path, {f"{n}.png": encode(picture(n, *size), "PNG") for n, size in enumerate(sizes)}
    )
    for own in [0], [1, 2], [], [3], [4]:
        parts = [
            [*[{"type": "image"}] * len(own), {"type": "text", "text": "Q"}],
            [{"type": "text", "text": "A"}],
        ]
        rows.append({"messages": dialogue(*parts), "images": [f"{n}.png" for n in own]})
    expected = processor(
        text=[processor.apply_chat_template(each["messages"]) for each in rows],
        images=[Image.open(tmp_path / name) for each in rows for name in each["images"]],
        padding=True,
        return_tensors="pt",
    )
    source, own = (
        table(tmp_path, rows).prepare([ops.Chat(folder, **options)]),
        processor.image_processor,
    )
    steps.append(ops.Normalize(own.image_mean, own.image_std))
    got = model_inputs(next(iter(load(fl.Pipeline(source, steps), 5, shuffle=False))), model)
    assert got.keys() - expected.keys() == {"labels"}
    padded = next(iter(load(fl.Pipeline(source, steps), 5, shuffle=False, padded=True)))
    torch.testing.assert_close(model_inputs(padded, model), got, atol=0, rtol=0)
    is_real = expected["attention_mask"] > 0
    assert got["input_ids"][is_real].tolist() == expected["input_ids"][is_real].tolist()
    for name in expected.keys() - {"input_ids"}:
        # Within two levels of 255.
        torch.testing.assert_close(
            got[name],
            expected[name],
            atol=2.01 / 255 / min(own.image_std),
            rtol=0,
            check_dtype=False,
        )
    (packed,) = load(fl.Pipeline(fl.sources.Packed(source, 300), steps), 9)
    assert len(packed.ids) < len(rows)
    with torch.no_grad():
        torch.testing.assert_close(
            model.eval()(**model_inputs(packed, model)).loss, model(**got).loss
        )
