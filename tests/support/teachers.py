"""Small models that are trained until they depend on their norms."""

from functools import cache

import torch
from support.families import CAUSAL, DECODER, ENCODER, VOCABULARY, hugging_face, real_tokens
from torch.nn import functional as F

_WIDE = {"hidden_size": 32, "intermediate_size": 128}
_MODELS = {
    "bert": hugging_face("bert", "AutoModelForTokenClassification", **ENCODER | _WIDE, num_labels=4),
    "llama": hugging_face("llama", CAUSAL, **DECODER | _WIDE | {"head_dim": 16}),
}


def counting_batch(seed, size=32):
    """Each sequence counts up from a random word, by a stride of its own."""
    generator = torch.Generator().manual_seed(seed)
    spans = (0, 45), (1, 5), (6, 17)
    start, stride, length = (torch.randint(*span, (size, 1), generator=generator) for span in spans)
    real = real_tokens(length[:, 0].tolist())
    ids = 5 + (start + stride * torch.arange(real.shape[1])) % (VOCABULARY - 5)
    return {"input_ids": ids * real, "attention_mask": real.long()}


@cache
def trained_teacher(name):
    """BERT tags each word by the one before it, and Llama predicts the next."""
    torch.manual_seed(0)
    model = _MODELS[name]()
    optimizer = torch.optim.AdamW(model.parameters(), 6e-3)
    for step in range(250):
        batch = counting_batch(step)
        ids, real = batch["input_ids"], batch["attention_mask"].bool()
        labels = ids.roll(1, 1) % 4 if name == "bert" else ids.roll(-1, 1)
        counted = real & real.roll(1 if name == "bert" else -1, 1)
        F.cross_entropy(model(**batch).logits[counted], labels[counted]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()
