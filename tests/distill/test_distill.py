"""`distill` through its public interface, on tiny models."""

import copy
import itertools
import math
import signal

import pytest
import torch
from support.families import FAMILIES, VOCABULARY
from support.teachers import counting_batch, trained_teacher
from torch import nn
from torch.nn import functional as F

import tidnorm
from tidnorm import InputError, TidnormError
from tidnorm.distill import distilling, refit, training
from tidnorm.distill.objective import Objective
from tidnorm.layers import BatchNorm
from tidnorm.layers.recognise import find_norms

LENGTHS = (12, 9, 7, 11, 5, 8, 10, 6)
QUICK = ["bert", "gpt2", "llama", "t5", "vit", "torch_post"]
STEPS = {"vit": 100}  # An untrained ViT's error can fall far more slowly than the others'.


def teacher_of(name):
    """With norm weights that vary by channel, as trained ones do."""
    model = FAMILIES[name].build().eval()
    with torch.no_grad():
        for norm in find_norms(model):
            for parameter in model.get_submodule(norm).parameters():
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def batches_of(name, count=16, **options):
    return [FAMILIES[name].batch(LENGTHS, seed=seed, **options) for seed in range(count)]


def distill(model, batches, **options):
    return tidnorm.distill(model, batches, **{"steps": 6, "tolerance": math.inf, "progress": False} | options)


@torch.no_grad()
def distance(name, ours, theirs):
    family = FAMILIES[name]
    batch = family.batch(LENGTHS * 4, seed=500)
    ours, theirs = (family.real_output(model(**batch), batch) for model in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())


def assert_same_state(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in FAMILIES]
)
def test_the_result_follows_its_teacher_and_folds(name):
    teacher = teacher_of(name)
    before = copy.deepcopy(teacher)
    student = distill(teacher, batches_of(name, 48), steps=STEPS.get(name, 40), tolerance=0.5)
    assert_same_state(teacher, before)
    assert type(student) is type(teacher) and not student.training and not find_norms(student)
    assert all(student.get_submodule(norm).frozen for norm in find_norms(teacher))
    assert [key for key, _ in student.named_parameters()] == [key for key, _ in teacher.named_parameters()]
    assert distance(name, student, teacher) < 0.4
    folded = tidnorm.fold(student, FAMILIES[name].batch())
    assert not any(isinstance(module, BatchNorm) for module in folded.modules())
    assert distance(name, folded, student) < 1e-4


@pytest.mark.parametrize(("name", "bound"), [("bert", 0.009), ("llama", 0.07)])
@torch.no_grad()
def test_a_trained_teacher_is_followed_closely(name, bound):
    with torch.enable_grad():
        teacher = trained_teacher(name)
    batches, unseen = [counting_batch(1000 + seed) for seed in range(40)], counting_batch(5000, size=256)
    decided = unseen["attention_mask"].bool()
    decided[:, :2] = False  # The stride is not known yet.

    def divergence(model):
        ours, theirs = (side(**unseen).logits[decided].log_softmax(-1) for side in (model, teacher))
        return float(F.kl_div(ours, theirs, reduction="batchmean", log_target=True))

    control = tidnorm.convert(copy.deepcopy(teacher), "bn", allow_trained=True)
    tidnorm.recalibrate(control, batches)
    brief, long = (divergence(distill(teacher, batches, steps=steps)) for steps in (1, 150))
    assert long < bound < min(brief, divergence(control.eval())) / 1.5


def test_the_result_fine_tunes_as_the_function_that_is_deployed(tmp_path):
    student = distill(teacher_of("bert"), batches_of("bert")).train()
    batch, labels = FAMILIES["bert"].batch(LENGTHS), torch.arange(8) % 2
    statistics = {key: buffer.clone() for key, buffer in student.named_buffers() if "running" in key}
    optimizer = torch.optim.Adam(student.parameters(), 3e-3)
    for _ in range(30):
        optimizer.zero_grad()
        student(**batch, labels=labels).loss.backward()
        optimizer.step()
    in_training = student(**batch).logits
    assert in_training.argmax(-1).equal(labels)
    assert all(student.get_buffer(key).equal(buffer) for key, buffer in statistics.items())
    tidnorm.save(student, tmp_path)
    folded = tidnorm.fold(tidnorm.load(tmp_path), batch)
    torch.testing.assert_close(folded(**batch).logits, in_training, rtol=1e-4, atol=1e-4)


def test_cached_generation_equals_uncached():
    folded = tidnorm.fold(distill(teacher_of("llama"), batches_of("llama")), FAMILIES["llama"].batch())
    prompt = torch.randint(5, VOCABULARY, (2, 4))
    cached, uncached = (folded.generate(prompt, max_new_tokens=8, use_cache=flag) for flag in (True, False))
    assert cached.equal(uncached)


def test_the_report_is_of_real_tokens_that_were_not_trained_on(monkeypatch):
    trained_on, forward = [], Objective.forward
    monkeypatch.setattr(Objective, "forward", lambda *args: trained_on.append(args[1]) or forward(*args))
    teacher, batches = teacher_of("t5"), batches_of("t5", 4)
    student = distill(teacher, batches)
    (held_out,) = (b for b in batches if not any(b["input_ids"].equal(t["input_ids"]) for t in trained_on))
    with torch.no_grad():
        ours, theirs = (model(**held_out).logits.double().log_softmax(-1) for model in (student, teacher))
    real = held_out["decoder_attention_mask"].bool()
    kl = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1) * real
    report = tidnorm.distill_report(student)
    assert report.held_out.mean == pytest.approx(float(kl.sum() / real.sum()), rel=1e-3)
    assert report.held_out.worst == pytest.approx(float((kl.sum(1) / real.sum(1)).max()), rel=1e-3)
    assert report.held_out.agreement == pytest.approx(
        float((ours.argmax(-1) == theirs.argmax(-1))[real].double().mean())
    )
    assert list(report.odd) == ["long", "very short", "repetitive", "random tokens"]


def test_order_padding_labels_and_the_global_seed_change_nothing():
    teacher = teacher_of("bert")
    padded = [batch | {"labels": torch.zeros(8).long()} for batch in batches_of("bert", length=20, filler=7)]
    first = distill(teacher, batches_of("bert"))
    torch.manual_seed(99)
    with torch.inference_mode():
        second = distill(teacher.train(), reversed(padded))
    assert_same_state(first, second)
    assert teacher.training


def test_an_endless_stream_is_read_only_as_far_as_needed():
    seeds = itertools.count()
    distill(teacher_of("vit"), (FAMILIES["vit"].batch(seed=seed) for seed in seeds))
    assert next(seeds) == math.ceil(64 * 1024 / (3 * 16))  # Steps, by tokens, over three small pictures.


def test_a_half_precision_model_keeps_its_dtype():
    student = distill(teacher_of("vit").bfloat16(), batches_of("vit"))
    assert {parameter.dtype for parameter in student.parameters()} == {torch.bfloat16}
    assert tidnorm.distill_report(student).held_out.finite


@pytest.mark.parametrize("name", ["gpt2", "torch_post"])
@pytest.mark.parametrize(("owner", "piece", "last"), [(refit.Refit, "_fit", 3), (Objective, "forward", 6)])
def test_a_run_resumed_after_ctrl_c_ends_as_one_left_alone(name, owner, piece, last, tmp_path, monkeypatch):
    teacher, batches, path = teacher_of(name), batches_of(name), tmp_path / "run"
    whole = distill(teacher, batches, steps=16)
    calls, work = itertools.count(1), getattr(owner, piece)

    def interrupted_once(*args):
        if next(calls) == last:
            signal.raise_signal(signal.SIGINT)
        return work(*args)

    monkeypatch.setattr(owner, piece, interrupted_once)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            distill(teacher, batches, steps=16, checkpoint=path)
    finally:
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert_same_state(distill(teacher, batches, steps=16, checkpoint=path), whole)
    assert next(calls) - 1 == (16 if owner is Objective else len(find_norms(teacher)))


def test_a_file_that_is_not_this_runs_is_refused_and_kept(tmp_path):
    teacher, batches, path = teacher_of("vit"), batches_of("vit"), tmp_path / "run"
    distill(teacher, batches, checkpoint=path)
    with pytest.raises(InputError, match="6 steps, which cannot be cut to 5"):
        distill(teacher, batches, checkpoint=path, steps=5)
    with pytest.raises(InputError, match="keeps other norms"):
        distill(teacher, batches, checkpoint=path, keep=1)
    with pytest.raises(InputError, match="another model"):
        distill(FAMILIES["vit"].build(1), batches, checkpoint=path)
    with pytest.raises(InputError, match="other batches"):
        distill(teacher, batches_of("vit", 32)[16:], checkpoint=path)
    path.write_bytes(cut := path.read_bytes()[:-10])
    with pytest.raises(InputError, match="not a whole checkpoint"):
        distill(teacher, batches, checkpoint=path)
    assert path.read_bytes() == cut


def test_a_model_far_from_its_teacher_is_not_returned():
    """Tokens whose scales differ a millionfold need their norm."""
    torch.manual_seed(0)
    batches = [torch.randn(16, 8) * 10 ** (6 * torch.rand(16, 1)) for _ in range(8)]
    with pytest.raises(TidnormError, match=r"loses .* not returned"):
        tidnorm.distill(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)), batches, steps=3, progress=False)


def test_a_model_that_overflows_on_odd_input_is_not_returned(monkeypatch):
    def spoil_a_rare_token(pair, *args):
        pair.student.get_input_embeddings().weight[3] = 1e38
        return optimizer(pair, *args)

    optimizer = training.Optimizer
    monkeypatch.setattr(training, "Optimizer", spoil_a_rare_token)
    with pytest.raises(TidnormError, match=r"NaN or an infinity .*random tokens"):
        distill(teacher_of("bert"), batches_of("bert"), clamp=False)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "at least two"),
        ([torch.ones(2, 4)] * 5, {}, "at least two different"),
        (torch.ones(2, 4), {}, "not a Tensor"),
        (["some", "text"], {}, "not str"),
        ([torch.ones(2, 4), torch.full((2, 4), math.nan)], {}, "NaN"),
        ([], {"steps": 0}, "steps must be"),
        ([], {"keep": 1}, "keep must be a number from 0 to 0"),
        ([], {"keep": "head.*"}, "matches none"),
        ([], {"tolerance": 0}, "tolerance must be"),
    ],
)
def test_bad_input(batches, options, message):
    with pytest.raises(InputError, match=message):
        distill(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), batches, **options)


def test_a_model_without_norms_or_a_report():
    with pytest.raises(InputError, match="no LayerNorm or RMSNorm"):
        distill(nn.Linear(4, 4), [])
    with pytest.raises(InputError, match="not returned by distill"):
        distilling.distill_report(nn.Linear(4, 4))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", QUICK)
def test_on_a_gpu(name, tmp_path):
    teacher = teacher_of(name).cuda()
    student = distill(teacher, batches_of(name, 48), steps=STEPS.get(name, 40), checkpoint=tmp_path / "run")
    assert all(tensor.is_cuda for tensor in student.state_dict().values())
    assert distance(name, student.cpu(), teacher.cpu()) < 0.4
