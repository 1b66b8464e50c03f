import copy
import math
import random
from types import SimpleNamespace

import pytest
import torch
from support.planted import (
    FEATURES,
    Encoder,
    TokenBatchNorm,
    convnet,
    images,
    own_mask,
    perceptron,
    sequences,
    settle,
    vectors,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tidnorm
from tidnorm import BalancedBatchNorm, InputError, MaskedBatchNorm, MaskError
from tidnorm._core.batches import call
from tidnorm.diagnose.conditioning import conditioning
from tidnorm.layers import batch_statistics, make_norm


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def measure(model, batches, **options):
    return tidnorm.diagnose(model, batches, experiments=False, **options)


def direct_tid(model, batches):
    """Each stock layer's TID in float64, from a copy in training mode that has no momentum."""
    model, ratios = copy.deepcopy(model).double().eval(), {}

    def hook(layer, args):
        var, mean = torch.var_mean(args[0].transpose(0, 1).flatten(1), dim=1, correction=0)
        running = (layer.running_var + layer.eps).sqrt()
        offsets = mean - layer.running_mean, (var + layer.eps).sqrt() - running
        ratios[layer.label].append([float(offset.norm() / running.norm()) for offset in offsets])

    for name, layer in model.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.train().momentum, layer.label, ratios[name] = 0.0, name, []
            layer.register_forward_pre_hook(hook)
    with torch.no_grad():
        for batch in batches:
            model(batch.double())
    return {name: torch.tensor(rows).mean(0).tolist() for name, rows in ratios.items()}


def direct_gap(model, batches, pick=lambda output, batch: output):
    with torch.no_grad():
        evaluated = torch.cat([pick(call(model.eval(), batch), batch).flatten() for batch in batches])
    with batch_statistics(model):
        trained = torch.cat([pick(call(model, batch), batch).flatten() for batch in batches])
    return float((trained - evaluated).norm() / trained.norm())


def assert_tid_is_direct(model, batches):
    layers = measure(model, batches).layers
    expected = direct_tid(model, batches)
    assert list(layers) == list(expected)
    for name, layer in layers.items():
        assert [layer.mean_tid, layer.var_tid] == pytest.approx(expected[name], rel=1e-4)


def snapshot(model):
    tensors = [*model.state_dict(keep_vars=True).items(), *model.named_buffers()]
    return (
        [
            (name, id(t), t._version, t.detach().cpu().numpy().tobytes(), t.grad is None)
            for name, t in tensors
        ],
        [
            (m.training, set(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in model.modules()
        ],
        [getattr(m, "sync", None) for m in model.modules()],
        torch.get_rng_state().tolist(),
        torch.is_grad_enabled(),
        torch.backends.mha.get_fastpath_enabled(),
    )


def assert_untouched(model, batches):
    before = snapshot(model)
    tidnorm.diagnose(model, batches)
    assert snapshot(model) == before
    with pytest.raises(RuntimeError):
        broken = {"x": batches[0]["x"][..., :1]} if isinstance(batches[0], dict) else batches[0][:, :1]
        tidnorm.diagnose(model, [batches[0], broken])
    assert snapshot(model) == before


@pytest.mark.parametrize("dimensions", [0, 1, 2, 3])
def test_stock_tid_and_gap_agree_with_a_direct_computation(dimensions):
    generator = random.Random(dimensions)
    norm = [nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d][dimensions]
    model = nn.Sequential(norm(3), nn.ReLU(inplace=True), nn.Dropout(), norm(3, eps=0.1, affine=False))
    for tensor in model.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    batches = [torch.randn(generator.randint(4, 9), 3, *[3] * dimensions) for _ in range(70)]
    assert_tid_is_direct(model, batches)
    assert measure(model, batches).gap == pytest.approx(direct_gap(model, batches), rel=1e-4)


@pytest.mark.slow
def test_pretrained_resnet_agrees_with_float64_and_is_untouched():
    model = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True)
    batches = list(torch.randn(2, 8, 3, 64, 64))
    assert_tid_is_direct(model, batches)
    assert_untouched(model, batches)


@pytest.mark.parametrize("name", ["bn", "rbn", "brn", "powernorm", "mabn", "stock"])
def test_gap_covers_real_tokens_with_the_norms_as_in_training(name):
    options = {"warmup": 3} if name == "brn" else {"mean_weight": 0, "std_weight": 0} if name == "rbn" else {}
    model = Encoder(TokenBatchNorm if name == "stock" else lambda width: make_norm(name, width, **options))
    batches = sequences(4, 3)
    settle(model, batches, passes=0 if name == "rbn" else 4)
    batches = [batch | {"x": 2 * batch["x"]} for batch in batches]
    diagnosis = tidnorm.diagnose(model, batches, mask=own_mask if name == "stock" else None)
    expected = direct_gap(model, batches, lambda output, batch: output[batch["mask"]])
    assert diagnosis.gap == pytest.approx(expected, rel=1e-4) and expected > 0.01
    assert (diagnosis.mean_tid is None) == (name in ("powernorm", "mabn"))


def test_torchs_padding_mask_is_read_as_documented_where_every_row_starts_with_padding():
    layer = nn.TransformerEncoderLayer(FEATURES, 2, 16, 0.0, batch_first=True, norm_first=True)
    src, padding = torch.randn(6, 9, FEATURES), torch.arange(9) < torch.randint(1, 6, (6, 1))
    found = tidnorm.diagnose(layer, [{"src": src, "src_key_padding_mask": padding}]).conditioning["norm1"]
    real = src[~padding].double()
    assert found.c_max == pytest.approx(float(torch.linalg.svdvals(real)[0] ** 2 / len(real)), rel=1e-4)


def test_masked_tid_ignores_the_padding():
    layer, x, mask = MaskedBatchNorm(4), torch.randn(6, 5, 4), torch.rand(6, 5) > 0.4
    padded = measure(layer, [(x.masked_fill(~mask[..., None], math.nan), mask)])
    packed = measure(layer, [x[mask]])
    assert padded.mean_tid == pytest.approx(float(x[mask].mean(0).norm() / 2), rel=1e-4)
    assert (padded.var_tid, padded.gap) == pytest.approx((packed.var_tid, packed.gap))


@pytest.mark.parametrize("ours", [False, True])
def test_the_model_is_untouched_also_after_an_error(ours):
    model, batches = (Encoder(), sequences(8, 3)) if ours else (convnet(), images(8, 3))
    settle(model, batches, passes=32).train()
    next(model.children()).eval()
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_pre_hook(lambda module, args: module.calls.add_(torch.rand(())) is None or None)
    # Shifted, so that the search over inputs runs too.
    assert_untouched(model, [b | {"x": b["x"] + 3} if ours else b + 3 for b in batches])


class Wrapped(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.body, self.wrap = settle(perceptron(), vectors(), passes=8), wrap

    def forward(self, x):
        return self.wrap(self.body(x))


@pytest.mark.parametrize(
    "wrap, output_fn, pick",
    [
        (lambda y: {"hidden": -y.exp(), "logits": y + 9}, None, lambda y: y - y.mean(-1, keepdim=True)),
        (lambda y: SimpleNamespace(logits=y[:, :1]), None, lambda y: y[:, :1]),
        (lambda y: {"logits": y.index_fill(1, torch.tensor(0), -math.inf)}, None, None),
        (lambda y: (y.mean(), y.argmax(-1), [y + 1, y]), None, lambda y: y + 1),
        (lambda y: {"logits": y}, lambda output: output["logits"].exp(), torch.exp),
    ],
)
def test_which_output_is_compared(wrap, output_fn, pick):
    model, batches = Wrapped(wrap), vectors(16, 2)
    gap = measure(model, batches, output_fn=output_fn).gap
    if pick is None:
        assert 0.01 < gap < 10
    else:
        assert gap == pytest.approx(direct_gap(model.body, batches, lambda y, batch: pick(y)), rel=1e-4)


def test_both_losses_from_a_loader_with_labels_or_from_the_model():
    model, x, labels = perceptron(), torch.randn(32, FEATURES), torch.randint(4, (32,))
    loader = DataLoader(TensorDataset(x, labels), batch_size=32, shuffle=True)
    diagnosis = measure(model, loader, loss_fn=lambda y, batch: nn.functional.cross_entropy(y, batch[1]))
    losses = [nn.functional.cross_entropy(model.train(mode)(x), labels).item() for mode in (False, True)]
    assert [diagnosis.loss, diagnosis.loss_batch_stats] == pytest.approx(losses)
    assert measure(model, loader).loss is None
    model = Wrapped(lambda y: {"loss": y.square().mean(), "logits": y}).eval()
    assert measure(model, [x]).loss == pytest.approx(model(x)["loss"].item())


def test_random_draws_and_in_place_changes_of_the_input_are_no_gap():
    class Noisy(nn.Sequential):
        def forward(self, x):
            return 0 * super().forward(x.mul_(2)) + x + torch.randn_like(x)

    assert measure(Noisy(nn.BatchNorm1d(FEATURES)), vectors(8, 2)).gap == 0


def test_an_unfinished_run_is_told_how_to_finish_and_a_frozen_one_has_no_gap():
    model, batches = Encoder(lambda width: BalancedBatchNorm(width, total_steps=10)), sequences(8, 2)
    diagnosis = measure(settle(model, batches, passes=3), batches)
    assert diagnosis.gap > 0 and "stopped before the freeze" in diagnosis.summary
    assert "remaining 7 steps" in diagnosis.advice[0] and "tidnorm.freeze" in diagnosis.advice[0]
    diagnosis = tidnorm.diagnose(settle(model, batches, passes=7), batches)
    assert diagnosis.gap == 0 and diagnosis.causes == [] and diagnosis.advice == ["Nothing."]
    assert all(layer.frozen and layer.mean_tid is None for layer in diagnosis.layers.values())
    assert "norms.0    frozen" in str(diagnosis)


def test_non_finite_running_statistics_are_named(tmp_path):
    model = perceptron()
    model[4].running_var[0] = math.nan
    diagnosis = tidnorm.diagnose(model, vectors(16, 2))
    assert math.isnan(diagnosis.gap) and diagnosis.advice[0].startswith("4: the running statistics")
    diagnosis.to_html(tmp_path / "page.html")


def test_batches_of_one_sample_or_none_are_left_out_and_noted():
    model, batches = perceptron(), vectors(16, 2)
    diagnosis = measure(model, iter([*batches, batches[0][:1], batches[0][:0]]))
    assert diagnosis.gap == measure(model, batches).gap and "left out" in diagnosis.notes[0]


def test_a_batch_norm_placed_by_hand_in_torchs_fused_encoder_is_pointed_out():
    layer = nn.TransformerEncoderLayer(FEATURES, 2, 16, batch_first=True)
    layer.norm1 = TokenBatchNorm(FEATURES)
    batches = list(torch.randn(2, 8, 6, FEATURES))
    assert "computes LayerNorm" in measure(layer, batches).advice[0]
    layer.activation_relu_or_gelu = 0
    assert "computes LayerNorm" not in str(measure(layer, batches))


def test_compiled_low_precision_and_inference_mode():
    model, batches = settle(convnet(), images(8, 4)), [x + 2 for x in images(8, 4)]
    plain = measure(model, batches)
    compiled = torch.compile(model, backend="eager")
    compiled(batches[0])
    assert measure(compiled, batches).layers == plain.layers
    with torch.inference_mode():
        assert "shift" in tidnorm.diagnose(model, [x.clone() for x in batches]).causes
    with torch.autocast("cpu", torch.bfloat16):
        assert measure(model, batches).gap == pytest.approx(plain.gap, rel=0.05)
    halved = tidnorm.diagnose(model.bfloat16(), [x.bfloat16() for x in batches])
    assert halved.gap == pytest.approx(plain.gap, rel=0.05) and "shift" in halved.causes


@pytest.mark.parametrize("norm", [nn.LayerNorm, MaskedBatchNorm])
def test_conditioning_is_that_of_the_real_tokens(norm):
    model, batches, inputs = Encoder(norm, width=10), sequences(8, 3), []
    got = conditioning(model, batches, own_mask)
    assert tidnorm.diagnose(model, batches, mask=own_mask).conditioning == got
    model.norms[1].register_forward_pre_hook(lambda module, args: inputs.append(args[0]))
    with batch_statistics(model):
        for batch in batches:
            model(**batch)
    x = torch.cat([x[batch["mask"]] for x, batch in zip(inputs, batches, strict=True)]).double()
    e = (torch.linalg.svdvals(x) ** 2 / len(x)).tolist()
    assert got["norms.1"] == pytest.approx([e[0], e[0] / e[4], e[0] / e[7]], rel=1e-3)


def test_a_layer_norm_model_has_no_gap_and_fewer_tokens_than_channels_are_singular():
    diagnosis = tidnorm.diagnose(nn.Sequential(nn.LayerNorm(FEATURES)), vectors(5, 1))
    assert diagnosis.gap == 0 and not diagnosis.layers and "C_80%" in str(diagnosis)
    assert math.isfinite(diagnosis.conditioning["0"].c_50) and diagnosis.conditioning["0"].c_80 == math.inf


def test_names_stay_text_in_the_page_and_the_terminal(tmp_path):
    model = nn.Sequential()
    model.add_module("<script>\x1b[2J", nn.BatchNorm1d(FEATURES))
    diagnosis = tidnorm.diagnose(model, [x + 1 for x in vectors(64, 4)])
    diagnosis.to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "<svg" in page and "stale" in page
    assert "\x1b" not in page + str(diagnosis) and str(diagnosis).isascii()


@pytest.mark.parametrize(
    "model, batches, options, error, message",
    [
        (nn.Linear(FEATURES, 2), vectors(4, 1), {}, InputError, "no norm"),
        (perceptron(), [], {}, InputError, "no batches"),
        (perceptron(), vectors(4, 1)[0], {}, InputError, r"pass \[batch\]"),
        (perceptron(), ["text"], {}, InputError, "not str"),
        (perceptron(), vectors(1, 2), {}, InputError, "fewer than two"),
        (perceptron(), [{"pixels": torch.zeros(2)}], {}, InputError, "takes input"),
        (perceptron(), vectors(4, 1), {"loss_fn": lambda y, batch: y}, InputError, "one number"),
        (perceptron(), vectors(4, 1), {"output_fn": lambda y: [y]}, InputError, "return a tensor"),
        (perceptron(), vectors(4, 1), {"mask_fn": lambda batch: batch}, MaskError, "boolean"),
        (Encoder(TokenBatchNorm), sequences(4, 1), {"mask": lambda x, mask: mask[:2]}, MaskError, "not fit"),
        (Encoder(TokenBatchNorm), sequences(4, 1), {}, MaskError, "mask=lambda"),
        (nn.LazyBatchNorm1d(), vectors(4, 1), {}, InputError, "no values yet"),
        (len, vectors(4, 1), {}, InputError, "torch.nn.Module"),
    ],
)
def test_bad_input_is_explained(model, batches, options, error, message):
    with pytest.raises(error, match=message):
        tidnorm.diagnose(model, batches, **options)


def _diagnose_on_one_rank(rank, store):
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model = nn.Sequential(nn.Linear(FEATURES, 4), MaskedBatchNorm(4, sync=True), nn.BatchNorm1d(4))
    parallel = nn.parallel.DistributedDataParallel(model)
    model.append(nn.SyncBatchNorm(4))
    if rank == 0:  # A collective would wait for the other rank, and pair up wrongly with its barrier.
        assert list(tidnorm.diagnose(parallel, vectors(16, 2)).layers) == ["1", "2", "3"]
    torch.distributed.monitored_barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_one_rank_can_diagnose_alone(tmp_path):
    torch.multiprocessing.start_processes(
        _diagnose_on_one_rank, (tmp_path / "store",), 2, start_method="fork"
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("norm", [MaskedBatchNorm, TokenBatchNorm])
def test_a_gpu_gives_the_same_diagnosis(norm):
    model = settle(Encoder(norm, causal=True), sequences())
    batches = sequences(ordered=True, signal=lambda position, length: 3 + length / 6)
    expected, got = tidnorm.diagnose(model, batches), tidnorm.diagnose(model.cuda(), batches)
    assert got.gap == pytest.approx(expected.gap, rel=1e-2) and set(got.causes) == set(expected.causes)
