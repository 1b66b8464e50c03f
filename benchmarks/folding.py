"""What folding gains and what it costs.

python benchmarks/folding.py speed            # against LayerNorm, and against the norms simply deleted
python benchmarks/folding.py sizes            # the first call of each size, and generate()
python benchmarks/folding.py cost             # the time that fold, save and load take
python benchmarks/folding.py precision DATA   # fp16 and int8, after training on a classification set
"""

import argparse
import copy
import logging
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn
from transformers import BertConfig, BertForSequenceClassification, GPT2Config, GPT2LMHeadModel

import tidnorm
from tidnorm._core.models import replace_modules
from tidnorm.experiments.readers import read_dataset
from tidnorm.fold import DEFAULT_MAX_SCALE

VOCABULARY = 8000


def bert(width, layers, labels=2, vocabulary=VOCABULARY):
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": max(2, width // 64)}
    return BertForSequenceClassification(
        BertConfig(vocab_size=vocabulary, num_hidden_layers=layers, num_labels=labels, **shape)
    )


class PreNormEncoder(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True, norm_first=True)
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.encoder = nn.TransformerEncoder(layer, layers, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, 2)

    def forward(self, input_ids, attention_mask):
        hidden = self.encoder(self.embedding(input_ids), src_key_padding_mask=attention_mask == 0)
        return self.head(hidden[:, 0])


def random_batch(size, length):
    lengths = torch.linspace(length, length // 2, size)[:, None]
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(1, VOCABULARY, (size, length)) * mask, "attention_mask": mask}


def without_norms(model):
    model = copy.deepcopy(model)
    norms = [name for name, module in model.named_modules() if isinstance(module, nn.LayerNorm)]
    replace_modules(model, {name: nn.Identity() for name in norms})
    return model


def converted(model, batch):
    model = tidnorm.convert(copy.deepcopy(model), "bn")
    tidnorm.recalibrate(model, [batch])
    return model


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle sessions must not spin.
    session = onnxruntime.InferenceSession(path, options)
    return lambda **batch: session.run(None, {name: tensor.numpy() for name, tensor in batch.items()})[0]


@torch.inference_mode()
def race(runners, batch, seconds):
    """Each runner's times, taken in turns so that a drift in the machine hits all alike."""
    times, names = {name: [] for name in runners}, list(runners)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(times[names[0]]) < 9:
        names.append(names.pop(0))
        for name in names:
            start = time.perf_counter()
            runners[name](**batch)
            times[name].append(time.perf_counter() - start)
    return {name: values[2:] for name, values in times.items()}


def speed_over(times, other):
    return statistics.median(
        theirs / ours for theirs, ours in zip(times[other], times["folded"], strict=True)
    )


def speed(options):
    print(
        "| Model | Width | Batch | Runtime | Folded, ms | vs norms deleted | vs LayerNorm |\n"
        + "|---" * 7
        + "|"
    )
    for name, build in (("BERT", bert), ("Pre-Norm", PreNormEncoder)):
        for width, shapes in ((128, ((1, 32), (16, 64))), (768, ((4, 64),))):
            torch.manual_seed(0)
            twin, example = build(width, 4).eval(), random_batch(8, 32)
            folded = tidnorm.fold(converted(twin, example), example, max_scale=None)
            assert not tidnorm.fold_report(folded).left
            models = {"folded": folded, "deleted": without_norms(twin), "ln": twin}
            paths = {kind: options.folder / f"{name}-{width}-{kind}.onnx" for kind in models}
            for kind, path in paths.items():
                if not path.exists():
                    tidnorm.export_onnx(models[kind], example, path)
            sessions = {kind: session_of(path) for kind, path in paths.items()}
            for size, length in shapes:
                for runtime, runners in (("PyTorch", models), ("ONNX Runtime", sessions)):
                    times = race(runners, random_batch(size, length), options.seconds)
                    cells = (
                        name,
                        width,
                        f"{size} x {length}",
                        runtime,
                        f"{1e3 * statistics.median(times['folded']):.3g}",
                    )
                    print("|", *(f"{cell} |" for cell in cells), end=" ")
                    print(f"{speed_over(times, 'deleted'):.2f}x | {speed_over(times, 'ln'):.2f}x |")


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def sizes(options):
    """The first call of each size is traced, and each step of generate() has a size of its own."""
    torch.manual_seed(0)
    shape = {"vocab_size": VOCABULARY, "n_layer": 6, "n_head": 6, "bos_token_id": 0, "eos_token_id": 0}
    texts = [random_batch(1, length) for length in range(8, 72, 2)]
    steps = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}

    def classify(model):
        for text in texts:
            model(**text)

    def generate(model):
        model.generate(**texts[0], **steps)

    print("| Model | Width | Work | LayerNorm, ms | Folded, new size | Folded, seen before |")
    print("|---" * 6 + "|")
    for width in (384, 768):
        for name, twin, work, run in (
            ("BERT", bert(width, 6), "A text of 8 to 70 tokens", classify),
            ("GPT-2", GPT2LMHeadModel(GPT2Config(n_embd=width, **shape)), "A step of `generate()`", generate),
        ):
            example = random_batch(2, 7)
            folded, rounds = tidnorm.fold(converted(twin.eval(), example), example), []
            for _ in range(2):
                fresh = copy.deepcopy(folded)  # A copy has seen no size.
                with torch.no_grad():
                    rounds.append([timed(run, model)[1] for model in (twin, fresh, fresh)])
            cells = (f"{1e3 * min(times) / 32:.3g} |" for times in zip(*rounds, strict=True))
            print(f"| {name} | {width} | {work} |", *cells)


def cost(options):
    print("| Model | Parameters | fold, s | save, s | load, s |\n" + "|---" * 5 + "|")
    tidnorm.fold(converted(bert(64, 1), random_batch(2, 8)), random_batch(2, 8))  # Imports, once.
    for name, width, layers in (("BERT, 6 x 256", 256, 6), ("BERT-base", 768, 12)):
        example = random_batch(4, 32)
        model = converted(bert(width, layers, vocabulary=30522), example)
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            folded, folding = timed(tidnorm.fold, model, example)
            _, saving = timed(tidnorm.save, folded, folder)
            _, loading = timed(tidnorm.load, folder)
        print(
            f"| {name} | {model.num_parameters() / 1e6:.0f}M | {folding:.2f} | {saving:.2f} | {loading:.2f} |"
        )


def encode(dataset, examples):
    counts = Counter(word for example in dataset.train for word in example.text.lower().split())
    index = {word: number for number, (word, _) in enumerate(counts.most_common(VOCABULARY - 3), 3)}
    rows = [[1] + [index.get(word, 2) for word in example.text.lower().split()[:47]] for example in examples]
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    return ids, torch.tensor([dataset.labels.index(example.label) for example in examples])


def inputs(ids):
    ids = ids[:, : int((ids > 0).sum(1).max())].contiguous()
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def train(model, ids, labels, steps, checkpoint):
    if checkpoint.exists():
        return tidnorm.load(checkpoint)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 5e-4, steps, pct_start=0.1, cycle_momentum=False
    )
    batches = ((ids > 0).sum(1) + 4 * torch.rand(len(ids))).argsort().split(32)
    for index in torch.randint(len(batches), (steps,)):
        model.train()(**inputs(ids[batches[index]]), labels=labels[batches[index]]).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    tidnorm.save(model, checkpoint)
    return model.eval()


@torch.no_grad()
def rounding_losses(model, ids, labels, path):
    """Accuracy in fp32, then for fp16 and int8: the relative error of the logits, the change in accuracy."""
    batches = [inputs(rows) for rows in ids.split(32)]
    tidnorm.export_onnx(model, batches[0], path, overwrite=True)
    quantize_dynamic(path, path)
    half, int8 = copy.deepcopy(model).half(), session_of(path)
    exact = torch.cat([model(**batch).logits for batch in batches])
    row = [100 * (exact.argmax(1) == labels).float().mean()]
    for run in (lambda **batch: half(**batch).logits.float(), int8):
        logits = torch.cat([torch.as_tensor(run(**batch)) for batch in batches])
        row += [
            100 * (logits - exact).norm() / exact.norm(),
            100 * (logits.argmax(1) == labels).float().mean() - row[0],
        ]
    return row


def precision(options):
    dataset = read_dataset(options.data, "classify")
    training, held_out = encode(dataset, dataset.train), encode(dataset, dataset.valid)
    rows = {}
    for seed in range(options.seeds):
        models = {}
        for norm in ("ln", "balanced"):
            torch.manual_seed(seed)
            model = bert(64, 6, len(dataset.labels))
            model = model if norm == "ln" else tidnorm.convert(model, total_steps=options.steps)
            models[norm] = train(model, *training, options.steps, options.folder / f"{norm}-{seed}")
        variants = {"LayerNorm": models["ln"]}
        for limit in (1.0, DEFAULT_MAX_SCALE, None):
            variants[f"Folded, max_scale={limit}"] = tidnorm.fold(
                models["balanced"], inputs(held_out[0][:8]), max_scale=limit
            )
        for name, model in variants.items():
            left = 13 if model is models["ln"] else len(tidnorm.fold_report(model).left)
            rows.setdefault(name, []).append(
                [left, *rounding_losses(model, *held_out, options.folder / "rounded.onnx")]
            )
    print("| Model | Norms left | Accuracy | fp16 error | fp16 accuracy | int8 error | int8 accuracy |")
    print("|---" * 7 + "|")
    for name, values in rows.items():
        print(
            "| {} | {:.1f} | {:.1f} | {:.3f}% | {:+.2f} | {:.2f}% | {:+.2f} |".format(
                name, *torch.tensor(values).mean(0)
            )
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "sizes", "cost", "precision"])
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument(
        "--folder", type=Path, help="keep the exported and trained models here, and reuse them"
    )
    parser.add_argument("--seconds", type=float, default=2.5, help="for each row of speed")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    if options.what == "precision" and options.data is None:
        parser.error("precision needs DATA")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        options.folder = options.folder or Path(scratch)
        options.folder.mkdir(parents=True, exist_ok=True)
        {"speed": speed, "sizes": sizes, "cost": cost, "precision": precision}[options.what](options)


if __name__ == "__main__":
    main()
