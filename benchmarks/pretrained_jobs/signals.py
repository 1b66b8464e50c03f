"""Models of pictures and of speech."""

import re
import shutil
from itertools import islice
from pathlib import Path

import torch
from PIL import Image
from torch.nn import functional as F

from pretrained_jobs.common import percent, teacher_and_student
from tidnorm.distill.tasks import edit_distance
from tidnorm.formats.collections import members
from tidnorm.formats.images import PICTURES, decode_picture
from tidnorm.integrations.transformers.predict_signals import predict_signals
from tidnorm.integrations.transformers.signals import of_pictures

# Debian's asterisk-core-sounds-en-wav and pocketsphinx-testdata.
PROMPTS, OTHER_SPEAKERS = Path("/usr/share/asterisk/sounds/en_US_f_Allison"), Path("/usr/share/pocketsphinx")


@torch.no_grad()
def outputs(pretrained, pictures, key):
    batches = (of_pictures(pretrained, pictures[start : start + 10]) for start in range(0, len(pictures), 10))
    return torch.cat([pretrained.model(**batch)[key] for batch in batches])


def labelled(data):
    found = [
        (decode_picture(one), int(one.name.split("/")[1]))
        for one in members(data / "photos/labelled.tar.gz", PICTURES)
    ]
    return [picture for picture, _ in found], torch.tensor([label for _, label in found])


def try_odd_pictures(both, data, key):
    values = torch.randint(256, (20, 224, 224, 3), generator=torch.Generator().manual_seed(0)).byte().numpy()
    colours = [(0, 0, 0), (255, 255, 255), *(tuple(pixels[0, 0]) for pixels in values[2:])]
    kinds = {
        "noise": [Image.fromarray(pixels) for pixels in values],
        "flat colours": [Image.new("RGB", (224, 224), colour) for colour in colours],
        "enlarged CIFAR": list(
            map(decode_picture, islice(members(data / "cifar10/test.tar.gz", PICTURES), 0, None, 50))
        ),
    }
    for kind, pictures in kinds.items():
        theirs, ours = (float(outputs(side, pictures, key).abs().max()) for side in both)
        print(f"Largest output on {kind}: {ours:.1f}, {ours / theirs:.2f} times the teacher's")


def vit(data, out, options):
    name = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    both = teacher_and_student(name, data / "photos/unlabelled.tar.gz", out, options, "images")
    pictures, labels = labelled(data)
    theirs, ours = (outputs(side, pictures, "logits").argmax(-1) for side in both)
    print(f"Top-1: teacher {percent(theirs == labels)}, student {percent(ours == labels)}")
    print(f"Agreement: {percent(ours == theirs)}")
    try_odd_pictures(both, data, "logits")


def dino(data, out, options):
    both = teacher_and_student(
        "facebook/dinov2-small", data / "photos/unlabelled.tar.gz", out, options, "images"
    )
    cosines = F.cosine_similarity(*(outputs(side, labelled(data)[0][::2], "pooler_output") for side in both))
    print(f"Class token: cosine, mean {cosines.mean():.4f}, worst {cosines.min():.4f}")
    try_odd_pictures(both, data, "last_hidden_state")


def whisper(data, out, options):
    """Every eighth prompt is scored, and the others are distilled on."""
    folders = {name: out.with_name(f"{out.name}-{name}") for name in ("train", "prompts", "speakers")}
    for number, path in enumerate(
        sorted(path for path in PROMPTS.rglob("*.wav") if "silence" not in path.parts)
    ):
        folder = folders["train" if number % 8 else "prompts"]
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / f"{number}.wav")
    folders["speakers"].mkdir(exist_ok=True)
    for path in OTHER_SPEAKERS.rglob("*.wav"):
        shutil.copy(path, folders["speakers"])
    both = teacher_and_student("openai/whisper-tiny", folders.pop("train"), out, options, "audio")
    for name, folder in folders.items():
        theirs, ours = (
            [
                re.findall(r"[\w']+", line.partition("\t")[2].lower())
                for line in predict_signals(side, folder, print)
            ]
            for side in both
        )
        errors, words = sum(map(edit_distance, ours, theirs)), sum(map(len, theirs))
        print(
            f"{len(ours)} {name}: word error against the teacher {100 * errors / words:.1f}% of {words} words"
        )
        loops = [
            (a, b)
            for a, b in zip(ours, theirs, strict=True)
            if max(len(a), len(b)) > 3 * min(len(a), len(b)) + 10
        ]
        errors, words = (
            errors - sum(edit_distance(*pair) for pair in loops),
            words - sum(len(b) for _, b in loops),
        )
        print(f"Without {len(loops)} on which one of the two repeats itself: {100 * errors / words:.1f}%")
