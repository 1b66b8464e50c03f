"""Batched beam search with a key-value cache."""

import torch
from torch import Tensor

from tidnorm.experiments.models import Writer
from tidnorm.experiments.transformer import Cache, KeysValues
from tidnorm.experiments.vocabulary import END

# Looking for finished sentences makes the host wait for a GPU, and copies the cache.
_STEPS_BETWEEN_LOOKS = {"cpu": 3, "cuda": 12}


@torch.no_grad()
def beam_search(
    model: Writer, prefix: Tensor, limits: Tensor, width: int, **memory: Tensor
) -> list[list[int]]:
    """The best continuation of each row of `prefix`, by mean log-probability, of at most `limits` tokens.

    A finished hypothesis keeps its place in the beam until a better one displaces it, so a width of 1 is
    greedy decoding. `memory` holds the decoder's keyword arguments, a row for each row of `prefix`.
    """
    device, width = prefix.device, min(width, model.head.out_features - END)
    waiting = torch.arange(len(prefix), device=device)
    tokens = prefix.repeat_interleave(width, dim=0)
    memory = {name: tensor.repeat_interleave(width, dim=0) for name, tensor in memory.items()}
    cache, slots = Cache(), torch.arange(width, device=device)
    only_first = torch.where(slots == 0, 0.0, -torch.inf)
    totals = only_first.expand(len(prefix), width)
    lengths, done = torch.zeros_like(totals), torch.zeros_like(totals, dtype=torch.bool)
    longest = int(limits.max())
    written = tokens.new_empty(len(tokens), 0)
    results = tokens.new_full((len(prefix), longest + 1), END)

    for step in range(1, longest + 1):
        log_p = model.next_logits(tokens, cache, **memory).float().log_softmax(-1)
        allowed = log_p[:, END:].unflatten(0, (-1, width))  # Padding and the unknown token come before END.
        gains, choices = allowed.topk(width) if width > 1 else allowed.max(-1, keepdim=True)
        candidates = totals[..., None] + torch.where(done[..., None], only_first, gains)
        choices = torch.where(done[..., None], 0, choices) + END
        lengths = lengths + ~done
        if width > 1:
            picks = (candidates / lengths[..., None]).flatten(1).topk(width).indices
            candidates, choices = (tensor.flatten(1).gather(1, picks) for tensor in (candidates, choices))
            lengths = lengths.gather(1, picks // width)
            parents = (picks // width + width * torch.arange(len(picks), device=device)[:, None]).flatten()
            written, cache.past = written[parents], _select(cache.past, parents)
        totals, tokens = candidates.flatten(1), choices.reshape(-1, 1)
        done = (choices.flatten(1) == END) | (limits[:, None] <= step)
        written = torch.cat([written, tokens], dim=1)

        if step % _STEPS_BETWEEN_LOOKS[device.type] == 0 or step == longest:
            results[waiting, :step] = written[::width]
            kept = (~done.all(1)).nonzero().squeeze(1)
            if not len(kept):
                break
            if len(kept) < len(waiting):
                rows = (width * kept[:, None] + slots).flatten()
                waiting, limits, totals, lengths, done = (
                    tensor[kept] for tensor in (waiting, limits, totals, lengths, done)
                )
                tokens, written = tokens[rows], written[rows]
                memory = {name: tensor[rows] for name, tensor in memory.items()}
                cache.past, cache.memory = _select(cache.past, rows), _select(cache.memory, rows)
    return [row[: row.index(END)] for row in results.tolist()]


def _select(entries: dict[torch.nn.Module, KeysValues], rows: Tensor) -> dict[torch.nn.Module, KeysValues]:
    return {layer: tuple(tensor.index_select(0, rows) for tensor in pair) for layer, pair in entries.items()}
