"""ONNX export: dynamic, free of norms, and checked before it is written."""

from functools import partialmethod

import onnx
import onnxruntime
import pytest
import torch
from support.folding import WIDTH, Encoder, Program, as_if_trained, tokens
from torch import nn

from tidnorm import InputError, TidnormError, export_onnx, fold


def test_a_folded_pre_norm_encoder_is_a_graph_without_norms(tmp_path):
    model, path = as_if_trained(Encoder(pre_norm=True, layers=1)), tmp_path / "model.onnx"
    report = export_onnx(fold(model, tokens()), tokens(1, 5), path)
    assert list(tmp_path.iterdir()) == [path]
    assert report.shapes_checked == 4
    assert not [node.op_type for node in onnx.load(path).graph.node if "Norm" in node.op_type]
    assert __file__.rpartition("tests")[0].encode() not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    for batch in (tokens(1, 1), tokens(7, 33)):
        (logits,) = session.run(["output"], {"tokens": batch.numpy()})
        torch.testing.assert_close(torch.tensor(logits), model(batch), rtol=1e-4, atol=1e-4)


def test_torchs_decoder_with_a_causal_mask_and_a_batch_size_from_len(tmp_path):
    def decode(m, x):
        x = torch.cat([m.start.weight.expand(len(x), 1, -1), x], 1)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return m.decoder(x, x, tgt_mask=future)

    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, 2, 8, batch_first=True), 1)
    model = Program(decode, start=nn.Embedding(1, WIDTH), decoder=decoder).eval()
    export_onnx(model, torch.randn(3, 5, WIDTH), tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"] and not decoder._forward_pre_hooks
    x = torch.randn(7, 9, WIDTH)
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input_0": x.numpy()})
    torch.testing.assert_close(torch.tensor(y), model(x), rtol=1e-4, atol=1e-4)


def test_weights_in_a_second_file_are_found_under_the_final_name(tmp_path, monkeypatch):
    as_if_large = partialmethod(torch.onnx.ONNXProgram.save, external_data=True)
    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", as_if_large)
    model, x = nn.Linear(64, 64), torch.randn(3, 64)
    export_onnx(model, x, tmp_path / "model.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.tensor(y), model(x))


def test_a_graph_that_differs_is_not_written(tmp_path):
    def by_size(m, x):
        return m.linear(x) if x.shape[0] > 1 else -m.linear(x)

    path = tmp_path / "model.onnx"
    path.write_text("earlier")
    with pytest.raises(TidnormError, match=r"differs from PyTorch.*input_0 \(1, 8\)"):
        export_onnx(Program(by_size, linear=nn.Linear(WIDTH, 2)), torch.randn(3, WIDTH), path, overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_model_that_cannot_be_exported_says_why(tmp_path):
    with pytest.raises(TidnormError, match="cannot export this Program"):
        export_onnx(Program(lambda m, x: x if x.sum() > 0 else -x), torch.ones(3), tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


def test_bad_targets_and_examples_are_refused_at_once(tmp_path):
    model, path = nn.Linear(2, 2), tmp_path / "model.onnx"
    with pytest.raises(InputError, match="is a folder"):
        export_onnx(model, torch.ones(3, 2), tmp_path)
    with pytest.raises(InputError, match="no tensor"):
        export_onnx(model, {"input": [1.0, 2.0]}, path)
    path.touch()
    with pytest.raises(InputError, match="already exists"):
        export_onnx(model, torch.ones(3, 2), path)
