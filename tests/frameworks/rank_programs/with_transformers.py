import tokenizers
import torch
import transformers

from common import PHASE, ROOT, die, pipeline, report, weights_of
from feedline.huggingface import Trainer

TOKENIZER = transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>")),
    pad_token="<pad>",
)
DATA = pipeline("tokens", "label")


class Dying(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 4:
            die()


def trainer_of(name, *callbacks, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 99}
    config = transformers.BertConfig(num_attention_heads=1, num_labels=3, **sizes)
    arguments = transformers.TrainingArguments(
        ROOT / name,
        num_train_epochs=3,
        gradient_accumulation_steps=2,
        learning_rate=0.05,
        save_steps=1,
        eval_strategy="epoch",
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
        report_to=[],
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


if PHASE == "first":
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
