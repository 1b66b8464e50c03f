"""Train a small BERT without LayerNorm under the Hugging Face Trainer, fold it and export it to ONNX.

    python examples/train_fold_export.py OUT

It needs the extras `transformers` and `onnx`, and no download: the task is to tell whether a sequence of
random tokens holds more low ids than high ones. OUT receives the folded model and model.onnx.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import tidnorm
from tidnorm.integrations.huggingface import TidnormCallback

VOCABULARY = 41


def make_examples(count):
    lengths = 2 * torch.randint(2, 12, (count,)) + 1
    return [torch.randint(1, VOCABULARY, (length,)) for length in lengths.tolist()]


def collate(sequences):
    ids = pad_sequence(sequences, batch_first=True)
    labels = [int((sequence <= VOCABULARY // 2).float().mean() > 0.5) for sequence in sequences]
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": torch.tensor(labels)}


def train(steps):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    model = BertForSequenceClassification(BertConfig(vocab_size=VOCABULARY, **sizes))
    tidnorm.convert(model, total_steps=None)  # The callback fills in the length of the run.
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            max_steps=steps,
            per_device_train_batch_size=32,
            learning_rate=2e-3,
            logging_steps=max(1, steps // 5),
            save_strategy="no",
            remove_unused_columns=False,
            dataloader_pin_memory=False,
        )
        data = make_examples(32 * steps)
        Trainer(model, arguments, collate, train_dataset=data, callbacks=[TidnormCallback()]).train()
    return model.cpu().eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} already exists. Choose a new folder.")
    torch.manual_seed(0)

    model = train(options.steps)
    print(tidnorm.describe(model))

    held_out = collate(make_examples(500))
    labels = held_out.pop("labels")
    example = {name: tensor[:8] for name, tensor in held_out.items()}
    folded = tidnorm.fold(model, example)
    print(tidnorm.fold_report(folded))
    with torch.no_grad():
        for title, classifier in (("converted", model), ("folded", folded)):
            accuracy = (classifier(**held_out).logits.argmax(-1) == labels).float().mean()
            print(f"Accuracy of the {title} model: {accuracy:.1%}")

    tidnorm.save(folded, options.out)
    print(tidnorm.export_onnx(folded, example, options.out / "model.onnx"))


if __name__ == "__main__":
    main()
