"""Checkpoints of version 2, which name each tensor by its place in a list."""

from torch import Tensor

from tidnorm.distill.linear import is_linear, untied_modules
from tidnorm.distill.optimizer import other_matrices
from tidnorm.distill.teacher_student import TeacherStudent


def from_version_2(state: dict[str, Tensor], pair: TeacherStudent) -> dict[str, Tensor]:
    """Its lists leave out the head, if it took the last linear layer for one, and channels-first norms."""
    layers = untied_modules(pair.student)
    norms = [name for name, stand_in in pair.stand_ins.items() if not stand_in.channels_first]
    if f"part.{len(layers) - 1}.log_scale" in state:
        del layers[pair.last_linear]
    others = {name: matrix for name, matrix in other_matrices(pair).items() if matrix.ndim == 2}
    taken = set(map(id, others.values()))
    learners = [name for name, layer in layers.items() if is_linear(layer) and id(layer.weight) not in taken]
    vectors = [f"{norm}.{vector}" for norm in norms for vector in ("log_scale", "shift")]
    places = {
        "part.": [*(f"student.{name}" for name in (*layers, *norms)), "objective"],
        "optimizer.learners.": [f"learner.{name}" for name in learners],
        "adam.": [f"adam.{name}" for name in (*vectors, *others)],
    }
    renamed = {}
    for key, tensor in state.items():
        if prefix := next((prefix for prefix in places if key.startswith(prefix)), None):
            place, _, rest = key.removeprefix(prefix).partition(".")
            key = f"{places[prefix][int(place)]}.{rest}"
        renamed[f"student.{key.removeprefix('other.')}" if key.startswith("other.") else key] = tensor
    if state["progress"][0]:  # The refit is over.
        renamed["progress"][2] = len(pair.stand_ins)
    logs = renamed.pop("optimizer.log_sensitivities", ())
    return renamed | {
        f"learner.{name}.log_sensitivity": log for name, log in zip(learners, logs, strict=False)
    }
