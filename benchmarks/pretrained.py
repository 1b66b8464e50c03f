"""Distil a pretrained model, fold it, and compare it with its teacher on inputs that it has not seen.

    python benchmarks/pretrained.py JOB DATA OUT [--steps N] [--keep N]

DATA holds the public data sets that the job names. The model is kept in OUT: a second call resumes it, or
only scores it. No student is refused. `depth` times random models of several depths.
"""

import argparse
import math
from pathlib import Path

import torch
from pretrained_jobs import pairs, signals, text
from pretrained_jobs.common import timed
from transformers import BertConfig, BertModel

import tidnorm


def depth(data, out, options):
    batches = [{"input_ids": ids} for ids in torch.randint(1000, (100, 16, 64))]
    for layers in (1, 4, 16):  # The first warms up.
        sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "vocab_size": 1000}
        model = BertModel(BertConfig(num_hidden_layers=layers, **sizes))
        print(f"{layers} layers: ", end="")
        timed(lambda model=model: tidnorm.distill(model, batches, progress=False, **{"steps": 30} | options))


JOBS = [
    *(text.sentiment, text.embeddings, text.entities, text.language, text.chat, text.finetune),
    *(pairs.reranker, pairs.answers, signals.vit, signals.dino, signals.whisper, depth),
]

if __name__ == "__main__":
    jobs = {job.__name__: job for job in JOBS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=argparse.SUPPRESS)
    parser.add_argument("--keep", type=int, default=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    jobs[options.pop("job")](options.pop("data"), options.pop("out"), options | {"tolerance": math.inf})
