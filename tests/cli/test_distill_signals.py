"""`tidnorm distill` and `predict` on pictures and recordings."""

import json
import tarfile

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from support.families import FAMILIES, WHISPER, hugging_face
from support.pretrained import write_model
from typer.testing import CliRunner

import tidnorm
from tidnorm import InputError
from tidnorm.cli import app
from tidnorm.formats.audio import RECORDINGS, decode_recording
from tidnorm.formats.collections import members
from tidnorm.layers.recognise import find_norms


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def distill(folder, *options):
    result = run(
        "distill", folder / "teacher", "--out", folder / "out", "--steps", 4, "--tolerance", 9, *options
    )
    assert result.exit_code == 0 and not find_norms(tidnorm.load(folder / "out"))
    return json.loads((folder / "out/report.json").read_text())["fidelity"]


def write_pictures(folder):
    folder.mkdir()
    for number, mode in enumerate(["RGB", "L", "RGBA", "P"] * 5):
        pixels = np.random.default_rng(number).integers(256, size=(9 + number, 12, 3), dtype=np.uint8)
        Image.fromarray(pixels).convert(mode).save(folder / f"{number:02}.PNG")
    (folder / "notes.txt").write_text("mine")
    return folder


def tone(rate, seconds=0.5, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)


def test_pictures_go_through_the_models_own_processor(tmp_path):
    FAMILIES["vit"].build().save_pretrained(tmp_path / "teacher")
    settings = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": 8, "width": 8},
        "image_std": [0.1] * 3,
    }
    (tmp_path / "teacher/preprocessor_config.json").write_text(json.dumps(settings))
    pictures = write_pictures(tmp_path / "pictures")
    with tarfile.open(tmp_path / "pictures.tar.gz", "w:gz") as archive:
        archive.add(pictures, "pictures")
    assert list(distill(tmp_path, "--images", tmp_path / "pictures.tar.gz")["odd"]) == [
        "noise",
        "flat colours",
        "enlarged",
    ]
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "teacher")
    chances = tidnorm.load(tmp_path / "out")(
        **processor(Image.open(pictures / "00.PNG"), return_tensors="pt")
    ).logits
    result = run("predict", tmp_path / "out", pictures)
    assert result.stdout.startswith(f"00.PNG\tLABEL_{chances.argmax()}\t{chances.softmax(-1).max():.4f}\n")
    assert result.stdout.count("\n") == 20 and "notes.txt" in result.stderr


def test_a_timm_model(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_vit", num_classes=5)
    (tmp_path / "teacher").mkdir()
    timm.models._hub.save_for_hf(model, tmp_path / "teacher", safe_serialization=True)
    assert distill(tmp_path, "--images", write_pictures(tmp_path / "pictures"))["held_out"]["task"] == "label"
    assert run("predict", tmp_path / "out", tmp_path / "pictures/00.PNG").stdout.startswith("00.PNG\tLABEL_")


def test_speech_is_judged_by_its_transcripts(tmp_path):
    write_model(tmp_path / "teacher", hugging_face("whisper", "AutoModelForSpeechSeq2Seq", **WHISPER))
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(tmp_path / "teacher")
    (tmp_path / "speech").mkdir()
    for number, (suffix, rate) in enumerate([("wav", 8000), ("FLAC", 44100), ("ogg", 22050), ("mp3", 48000)]):
        soundfile.write(tmp_path / f"speech/{number}.{suffix}", tone(rate, 1.7, 200 * (number + 1)), rate)
    assert distill(tmp_path, "--audio", tmp_path / "speech")["held_out"]["task"] == "transcript"
    lines = run("predict", tmp_path / "out", tmp_path / "speech").stdout.splitlines()
    assert [line.split("\t")[0] for line in lines] == ["0.wav", "1.FLAC", "2.ogg", "3.mp3"]


@pytest.mark.parametrize(
    ("rate", "subtype"), [(8000, "PCM_16"), (44100, "PCM_24"), (16000, "FLOAT"), (96000, "PCM_U8")]
)
def test_any_rate_and_two_channels_give_the_same_samples(rate, subtype, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.stack([1.5 * tone(rate), 0.5 * tone(rate)], 1), rate, subtype)
    (samples,) = (decode_recording(member, 16000) for member in members(tmp_path, RECORDINGS))
    torch.testing.assert_close(samples[200:-200], tone(16000)[200:-200].astype(np.float32), rtol=0, atol=0.01)


def test_a_broken_recording_is_named(tmp_path):
    (tmp_path / "a.wav").write_text("no sound")
    with pytest.raises(InputError, match=r"a\.wav as a recording"):
        [decode_recording(member, 16000) for member in members(tmp_path, RECORDINGS)]
