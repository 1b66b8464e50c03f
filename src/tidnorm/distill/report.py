"""What `distill` measured, and whether that is good enough."""

from dataclasses import dataclass

from torch import nn

from tidnorm._core.errors import TidnormError
from tidnorm.distill.fidelity import Fidelity
from tidnorm.report.table import Table
from tidnorm.report.text import count, percent

_MEASURES = {"kl": "KL", "cosine": "1 - cosine", "error": "relative error"}
_MOST_HARMS = 8


@dataclass(frozen=True, kw_only=True)
class DistillReport:
    """
    Attributes:
        held_out: The fidelity of the first output on the held-out inputs.
        outputs: The same for every output, by name.
        odd: The fidelity of the first output on each kind of odd input.
        overflows: The kinds on which an output is not finite.
        norms: Those that were replaced.
        kept: Those that stay.
        harm: Each norm's share of the damage that removing it does before any training, the largest first.
        clamps: How many of the replaced norms hold their input within bounds.
    """

    held_out: Fidelity
    outputs: dict[str, Fidelity]
    odd: dict[str, Fidelity]
    overflows: list[str]
    norms: list[str]
    kept: list[str]
    harm: dict[str, float]
    clamps: int
    steps: int
    tokens: int

    @property
    def summary(self) -> str:
        row = self.held_out
        return (
            f"Held out: {row.task} agreement {percent(row.agreement)}, "
            f"{_MEASURES[row.measure]} {row.mean:.4f}, {percent(row.lost)} of the teacher's quality lost."
        )

    def __str__(self) -> str:
        named = self.outputs | {f"odd: {kind}": row for kind, row in self.odd.items()}
        rows = [[name, *_cells(row)] for name, row in named.items()]
        header = ["held out", "task", "measure", "examples", "mean", "worst", "agreement", "lost", "largest"]
        ranked = list(self.harm)
        harms = [
            [name, "kept" * (name in self.kept), percent(self.harm[name])]
            for name in ranked
            if name in self.kept or name in ranked[:_MOST_HARMS]
        ]
        kept = f" and kept {len(self.kept)}" if self.kept else ""
        lines = [
            f"Replaced {count(len(self.norms), 'norm')}{kept}, with {count(self.clamps, 'clamp')}, "
            f"in {count(self.steps, 'step')} on {self.tokens:,} tokens.",
            "",
            Table(header, rows, text_columns=3).plain(),
            *["Every output on the odd inputs is finite, in float32 and bfloat16."]
            * bool(self.odd and not self.overflows),
            "",
            Table(["norms whose removal costs most", "", "share of the harm"], harms, text_columns=2).plain(),
        ]
        return "\n".join(lines)


def _cells(row: Fidelity) -> list[str]:
    figures = f"{row.mean:.4f}", f"{row.worst:.4f}", percent(row.agreement), percent(row.lost)
    return [row.task, _MEASURES[row.measure], str(row.examples), *figures, f"{row.largest:.2f}x"]


class DistillError(TidnormError):
    """`distill` did not reach a student that it can return. That `student` is here, with its report."""

    student: nn.Module


def worst_output(outputs: dict[str, Fidelity]) -> tuple[str, Fidelity]:
    """Where a model decides something, the features beside that are not what its user reads."""
    judged = {name: row for name, row in outputs.items() if row.task != "embedding"} or outputs
    return max(judged.items(), key=lambda item: item[1].lost if item[1].finite else float("inf"))
