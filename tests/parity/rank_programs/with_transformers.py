import json
import os

import pytest
import tokenizers
import torch
import transformers

import feedline as fl
from common import EVEN, PHASE, ROOT, die, pipeline, report, weights_of
from feedline._huggingface.trainer import Trainer

TOKENIZER = transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>")),
    pad_token="<pad>",
)
DATA = pipeline("tokens", "label")
ROWS = [*map(json.loads, (ROOT / "rows.jsonl").read_text().splitlines())][:EVEN]
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 99}
SIZES |= {"num_attention_heads": 1, "initializer_range": 0.5}
QUIET = {"use_cpu": True, "ddp_backend": "gloo", "disable_tqdm": True, "report_to": []}


class Dying(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 4:
            die()


def trainer_of(name, *callbacks, **options):
    torch.manual_seed(0)
    config = transformers.BertConfig(num_labels=3, **SIZES)
    arguments = transformers.TrainingArguments(
        ROOT / name,
        num_train_epochs=3,
        gradient_accumulation_steps=2,
        learning_rate=0.05,
        save_steps=1,
        eval_strategy="epoch",
        **QUIET,
    )
    return Trainer(
        transformers.BertForSequenceClassification(config),
        arguments,
        transformers.DataCollatorWithPadding(TOKENIZER),
        DATA,
        DATA,
        compute_metrics=lambda seen: {"count": len(seen.label_ids)},
        callbacks=[*callbacks],
        loader_options=options,
    )


def train(name, *callbacks, checkpoint=None, **options):
    trainer = trainer_of(name, *callbacks, **options)
    trainer.train(checkpoint and str(ROOT / checkpoint))
    report(trainer.args.process_index, **{name: weights_of(trainer.model)})
    return trainer


def bert():
    torch.manual_seed(0)
    steady = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return transformers.BertForSequenceClassification(
        transformers.BertConfig(num_labels=3, **steady, **SIZES)
    )


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def convolving():
    """Its convolution reaches across documents, whatever their positions."""
    model = llama()
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden + hidden.roll(1, 1))
    return model


def gpt2():
    torch.manual_seed(0)
    steady = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**steady, **SIZES))
    model.loss_type = "ForCausalLM"  # Or Transformers counts each row's first token in the mean.
    return model


def trainer_for(model, data, name, kind=Trainer, collator=None, loading=None, **options):
    usual = {"num_train_epochs": 2, "logging_steps": 1, "save_steps": 3, "learning_rate": 0.01}
    usual |= {"per_device_train_batch_size": 4, "train_sampling_strategy": "sequential"}
    # With this, Transformers multiplies BERT's loss by the number of ranks.
    usual["average_tokens_across_devices"] = model.can_generate()
    arguments = transformers.TrainingArguments(ROOT / name, **QUIET, **usual | options)
    return kind(
        model, arguments, collator, data, data, **{"loader_options": loading} if loading else {}
    )


def losses(trainer, checkpoint=None):
    trainer.train(checkpoint and str(ROOT / checkpoint))
    logged = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    return [*logged, trainer.evaluate()["eval_loss"]]


def padded_parity():
    """Token 5 pads, and some texts have it too."""
    source, padding = DATA.source.take(EVEN), transformers.DataCollatorWithPadding(TOKENIZER)
    own = [{"input_ids": each["tokens"], "label": each["label"]} for each in ROWS]
    theirs = losses(trainer_for(bert(), own, "theirs", transformers.Trainer, padding))
    padded = fl.Pipeline(source, [fl.ops.PadTo(9, fill=5)])
    rounded = fl.Pipeline(source, [fl.ops.PadTo(multiple=4, fill=5)])
    ours = [
        losses(trainer_for(bert(), padded, "padded")),
        losses(trainer_for(bert(), padded, "padded"), "padded/checkpoint-3"),
        losses(trainer_for(bert(), rounded, "rounded", collator=padding)),
        losses(trainer_for(bert(), source, "loader", loading={"padded": True})),
    ]
    return [ours, [theirs] * len(ours)]


def packed_parity(model, collator=None):
    """Against each document in a row of its own, with the same documents in each batch."""
    packed = fl.sources.Packed(pipeline("tokens").source, 16, seed=None).take(16)
    batch = next(iter(fl.Loader(fl.Pipeline(packed), 16, shuffle=False, world_size=1)))
    own = [
        {"input_ids": [tokens[segments == n].tolist() for n in range(1, segments.max() + 1)]}
        for tokens, segments in zip(batch["tokens"], batch["segments"], strict=True)
    ]

    def apart(rows):
        documents = [{"input_ids": each} for row in rows for each in row["input_ids"]]
        return transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)(documents)

    # Its mean is by rows, and theirs are of another number, so it is of one batch.
    one_batch = {"per_device_eval_batch_size": 16, "save_strategy": "no"}
    theirs = losses(trainer_for(model(), own, "apart", transformers.Trainer, apart, **one_batch))
    ours = losses(trainer_for(model(), packed, "packed", collator=collator, **one_batch))
    return [ours[:-1], theirs[:-1]] if PHASE == "first" else [ours, theirs]


def ids_trained(name, size, checkpoint=None, data=DATA, **options):
    """The first token of a row is one more than its id."""
    seen = []

    def collate(samples):
        seen.extend(int(each["input_ids"][0]) - 1 for each in samples)
        return transformers.DataCollatorWithPadding(TOKENIZER)(samples)

    options |= {"per_device_train_batch_size": size, "train_sampling_strategy": "random"}
    trainer = trainer_for(bert(), data, name, collator=collate, **options)
    trainer.train(checkpoint and str(ROOT / checkpoint))
    assert trainer.state.global_step == trainer.state.max_steps
    return seen


rank = int(os.environ["RANK"])
if PHASE != "second":
    report(rank, **{f"parity_{PHASE}": padded_parity(), f"packed_{PHASE}": packed_parity(llama)})
if PHASE == "alone":
    causal = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
    report(rank, packed_gpt2=packed_parity(gpt2, causal))
    with pytest.raises(fl.SpecError, match="attend to each other"):
        packed_parity(convolving)
    for size, each in [(3, 1), (30, 1), (4, 3)]:
        options = {"gradient_accumulation_steps": each}
        report(rank, **{f"after{size}": ids_trained("on", size, "resized/checkpoint-3", **options)})
    with pytest.raises(fl.StateError, match=r"other data(?!.*set_epoch).*ignore_data_skip=True"):
        ids_trained("on", 8, "resized/checkpoint-3", DATA.source.take(EVEN))
    (ROOT / "resized/checkpoint-3/feedline_state.json").unlink()
    with pytest.raises(fl.StateError, match="ignore_data_skip"):
        ids_trained("on", 3, "resized/checkpoint-3")
    report(rank, after8=ids_trained("on", 8, "resized/checkpoint-3"))
elif PHASE == "first":
    report(rank, before=ids_trained("resized", 4, max_steps=3))
    trainer = train("unbroken")
    logits, labels, _ = trainer.predict(DATA)
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(labels)).item()
    report(
        trainer.args.process_index, metrics=trainer.evaluate(), labels=labels.tolist(), loss=loss
    )
    trainer._train_batch_size = 1
    report(
        trainer.args.process_index,
        single=[len(b["labels"]) for b in trainer.get_train_dataloader()],
    )
    train("budgeted", batch_budget=30)
    train("killed", Dying())
else:
    train("budgeted_resumed", checkpoint="budgeted/checkpoint-4", batch_budget=30)
    train("resumed", checkpoint="killed/checkpoint-4")
    train("resumed_at_an_end", checkpoint="killed/checkpoint-3")
