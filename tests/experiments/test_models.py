import pytest
import torch
from support.toy_tasks import TASKS, random_model, toy_batch
from torch import nn
from torch.testing import assert_close

import tidnorm
from tidnorm.experiments.examples import model_inputs
from tidnorm.experiments.trained import Trained
from tidnorm.layers import Norm

PLACEMENTS = pytest.mark.parametrize("placement", ["post", "pre"])


@PLACEMENTS
def test_a_block_is_torchs_own_decoder_layer(placement):
    model, _ = random_model("translate", norm="ln", placement=placement)
    block = model.decoder.blocks[0]
    stock = nn.TransformerDecoderLayer(32, 2, 32, batch_first=True, norm_first=placement == "pre").double()
    stock.linear1, stock.linear2 = block.feedforward.layer[0], block.feedforward.layer[-1]
    stock.norm1, stock.norm2, stock.norm3 = block.attention.norm, block.cross.norm, block.feedforward.norm
    own, cross = block.attention.layer, block.cross.layer
    for theirs, ours, parts in [
        (stock.self_attn, own, [own.project]),
        (stock.multihead_attn, cross, [cross.project, cross.project_memory]),
    ]:
        theirs.in_proj_weight.data = torch.cat([part.weight for part in parts])
        theirs.in_proj_bias.data = torch.cat([part.bias for part in parts])
        theirs.out_proj = ours.output

    x, memory = torch.randn(3, 5, 32).double(), torch.randn(3, 7, 32).double()
    real = torch.arange(7) < torch.tensor([[7], [4], [1]])
    future = torch.ones(5, 5, dtype=torch.bool).triu(1)
    expected = stock.eval()(x, memory, tgt_mask=future, memory_key_padding_mask=~real)
    if placement == "pre":
        expected = model.decoder.norm(expected)
    assert_close(model.decoder(x, None, memory, real), expected)


@PLACEMENTS
@pytest.mark.parametrize("norm", ["ln", "bn", "balanced", "powernorm"])
def test_a_later_token_changes_no_earlier_prediction(norm, placement):
    model, _ = random_model("lm", norm=norm, placement=placement)
    batch = model_inputs(toy_batch("lm"))
    before = model(**batch)
    batch["tokens"][:, 9] = torch.where(batch["tokens"][:, 9] == 3, 4, 3)
    after = model(**batch)
    assert torch.equal(after[:, :9], before[:, :9])
    assert (after[:, 9:] != before[:, 9:]).any(-1).all()


@pytest.mark.parametrize("task", ["tag", "classify", "lm", "translate"])
def test_more_padding_changes_no_loss_or_gradient_in_training(task):
    found = []
    for padding in (0, 5):
        model, toy = random_model(task, norm="bn", norm_scope="everywhere", dropout=0, token_dropout=0)
        loss, _ = toy.loss(model.train(), toy_batch(task, padding=padding))
        loss.backward()
        found.append([loss, *(parameter.grad for parameter in model.parameters()), *model.buffers()])
    assert_close(*found)


def test_norm_layers_and_norm_scope_choose_where_the_norm_goes():
    def places(**overrides):
        model, _ = random_model("translate", norm="bn", **overrides)
        return {name.rsplit(".", 2)[0] for name, layer in model.named_modules() if isinstance(layer, Norm)}

    assert places() == {"encoder.blocks.0", "encoder.blocks.1"}
    assert places(norm_layers=1) == {"encoder.blocks.0"}
    assert places(norm_layers=1, norm_scope="everywhere") == {"encoder.blocks.0", "decoder.blocks.0"}


@PLACEMENTS
@pytest.mark.parametrize("task", TASKS)
def test_every_model_folds_and_keeps_its_outputs_on_other_shapes(task, placement):
    model, toy = random_model(task, norm="bn", norm_scope="everywhere", placement=placement)
    folded = tidnorm.fold(*Trained(model, toy).export_inputs())
    assert not any(isinstance(layer, Norm | nn.LayerNorm) for layer in folded.modules())
    batch = model_inputs(toy_batch(task, rows=5))
    assert_close(folded(**batch), model(**batch))
