"""Clamps, kept norms, refusals, and models and batches of other forms."""

import math

import pytest
import torch
from support.families import CAUSAL, ENCODER, FAMILIES, WHISPER, hugging_face
from torch import nn

import tidnorm
from tidnorm.distill.objective import Objective
from tidnorm.distill.teacher_student import TeacherStudent
from tidnorm.layers.recognise import find_norms


def distill(model, batches, **options):
    return tidnorm.distill(model, batches, **{"steps": 4, "tolerance": math.inf, "progress": False} | options)


def encoder(norm_first, layers=2):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first)
    stack = nn.TransformerEncoder(layer, layers, nn.LayerNorm(16), enable_nested_tensor=False)
    model = nn.Sequential(nn.Linear(8, 16), stack, nn.Linear(16, 4)).eval()
    for name in find_norms(model):  # Some gains are negative, which turns a channel's bounds around.
        model.get_submodule(name).weight.data *= torch.randn(16).sign() * (0.5 + torch.rand(16))
        model.get_submodule(name).bias.data.normal_(std=0.3)
    return model


def frames():
    return list(torch.randn(12, 8, 9, 8))


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_no_input_makes_a_student_run_away_before_or_after_folding(norm_first, tmp_path):
    teacher, batches, wild = encoder(norm_first), frames(), 1e3 * torch.randn(4, 9, 8)
    student, free = (distill(teacher, batches, clamp=clamp) for clamp in (True, False))
    assert student(wild).abs().max() < 10 * teacher(wild).abs().max() < free(wild).abs().max()
    folded = tidnorm.fold(student, batches[0], max_scale=None)
    assert len(tidnorm.fold_report(folded).clamps) == tidnorm.distill_report(student).clamps == 5
    assert not tidnorm.fold_report(folded).left and not tidnorm.distill_report(free).clamps
    for name, model in (("student", student), ("folded", folded)):
        tidnorm.save(model, tmp_path / name)
        for x in (batches[1], 5 * batches[1]):
            loaded = tidnorm.load(tmp_path / name, encoder(norm_first))
            torch.testing.assert_close(loaded(x), student(x), rtol=1e-3, atol=1e-3)


def test_the_norm_that_costs_most_is_the_one_kept():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms, self.head = nn.ModuleList(nn.LayerNorm(16) for _ in range(3)), nn.Linear(48, 4)

        def forward(self, x):
            """The second norm's tokens vary in size. So do the third's, but nothing depends on those."""
            uneven = x * (2 * x[..., :1]).exp()
            return self.head(
                torch.cat([self.norms[0](x), self.norms[1](uneven), 1e-3 * self.norms[2](uneven)], -1)
            )

    torch.manual_seed(0)
    teacher, batches = Branches(), list(torch.randn(20, 64, 16))
    best, other = (distill(teacher, batches, keep=keep) for keep in (1, "*.2"))
    assert (list(find_norms(best)), list(find_norms(other))) == (["norms.1"], ["norms.2"])
    report = tidnorm.distill_report(best)
    assert list(report.harm) == ["norms.1", "norms.0", "norms.2"] and report.norms == ["norms.0", "norms.2"]
    assert report.held_out.error < 0.5 * tidnorm.distill_report(other).held_out.error


def test_the_work_grows_in_step_with_the_depth(monkeypatch):
    def products(layers):
        calls.clear()
        distill(encoder(True, layers), frames())
        return len(calls)

    calls, linear = [], nn.functional.linear
    monkeypatch.setattr(nn.functional, "linear", lambda *args: calls.append(1) or linear(*args))
    assert products(8) <= 4.1 * products(2)


def test_a_hopeless_run_stops_after_a_quarter_and_hands_over_its_student():
    torch.manual_seed(0)
    batches = [torch.randn(16, 8) * 10 ** (6 * torch.rand(16, 1)) for _ in range(20)]
    with pytest.raises(tidnorm.DistillError, match="After 25 of 100 steps") as caught:
        distill(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)), batches, steps=100, tolerance=0.01)
    assert tidnorm.distill_report(caught.value.student).held_out.lost > 0.05


def test_a_loss_that_stays_not_finite_ends_the_run(monkeypatch):
    forward = Objective.forward
    monkeypatch.setattr(Objective, "forward", lambda *args: (forward(*args)[0] * math.nan, 1))
    with pytest.raises(tidnorm.DistillError, match=r"After 20 of 90 steps.*no longer finite"):
        distill(encoder(True), frames(), steps=90)


def test_every_output_is_measured_unless_output_fn_picks():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

        def forward(self, x):
            return {"easy": self.body(x), "hard": self.norm(x)}

    torch.manual_seed(0)
    batches = [torch.randn(16, 8) * 10 ** (6 * torch.rand(16, 1)) for _ in range(20)]
    with pytest.raises(tidnorm.DistillError, match="quality in hard"):
        distill(TwoHeads(), batches, tolerance=0.1)
    student = distill(TwoHeads(), batches, output_fn=lambda output: output["hard"][:, :3])
    assert list(tidnorm.distill_report(student).outputs) == ["output"]


@torch.no_grad()
def test_channels_first_norms_are_replaced():
    torch.manual_seed(0)
    teacher = hugging_face(
        "convnext",
        "AutoModelForImageClassification",
        hidden_sizes=[8, 16],
        depths=[1, 1],
        num_stages=2,
        patch_size=2,
    )().eval()
    batches = list(torch.randn(10, 16, 3, 8, 8))
    student = distill(teacher, batches, steps=4)
    folded = tidnorm.fold(student, batches[0])
    assert not any(isinstance(module, nn.LayerNorm) for module in folded.modules())
    pair = TeacherStudent(teacher, find_norms(teacher), batches[0])
    with pair.all_kept():
        torch.testing.assert_close(pair.student(batches[0]).logits, teacher(batches[0]).logits)
    torch.testing.assert_close(
        folded(3 * batches[1]).logits, student(3 * batches[1]).logits, rtol=1e-3, atol=1e-4
    )


class ClassToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(8, 2, 32, batch_first=True, norm_first=True)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.norm(self.block(x)[:, 0]))


def labelled(batches):
    return [(batch, torch.zeros(len(batch)).long()) for batch in batches]


_WAV2VEC = ENCODER | {
    "conv_dim": [8, 8],
    "conv_kernel": [10, 3],
    "conv_stride": [5, 2],
    "num_conv_pos_embeddings": 4,
}
FORMS = {
    "a norm on the class token": (ClassToken, frames),
    "labels beside the input": (ClassToken, lambda: labelled(frames())),
    "labels beside pictures": (FAMILIES["vit"].make, lambda: labelled(torch.randn(6, 8, 3, 8, 8))),
    "a model that reads its norm's dtype": (
        hugging_face("mamba", CAUSAL, **ENCODER, state_size=4),
        lambda: list(torch.randint(5, 50, (4, 4, 6))),
    ),
    "audio without transcripts": (
        hugging_face("whisper", "AutoModelForSpeechSeq2Seq", **WHISPER),
        lambda: list(torch.randn(4, 2, 8, 100)),
    ),
    "waveforms": (
        hugging_face("wav2vec2", "AutoModelForCTC", **_WAV2VEC, num_conv_pos_embedding_groups=2),
        lambda: [{"input_values": torch.randn(2, 800 + 100 * n)} for n in range(4)],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_a_student(form):
    torch.manual_seed(0)
    make, batches = FORMS[form]
    student = distill(make().eval(), batches())
    assert not find_norms(student) and tidnorm.distill_report(student).held_out.error < 0.7
