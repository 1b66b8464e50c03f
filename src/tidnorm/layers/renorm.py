"""Batch Renormalization (Ioffe, arXiv 1702.03275)."""

from typing import Any

from tidnorm.kernels.contract import Rule
from tidnorm.layers.batchnorm import BatchNorm


class BatchRenorm(BatchNorm):
    """Masked BN whose output is corrected toward the running statistics, within limits.

    It is plain BN for `warmup` passes. Then the limit on the ratio of deviations rises to 3 by pass
    `8 * warmup`, and the limit on the offset of the means to 5 by pass `5 * warmup`.
    """

    def __init__(self, num_features: int, warmup: int = 5000, **options: Any) -> None:
        super().__init__(num_features, **options)
        self._require(warmup >= 0, "warmup", warmup, "0 or more")
        self.warmup = warmup

    def options(self) -> dict[str, Any]:
        return {"warmup": self.warmup} | super().options()

    def _rule(self) -> Rule:
        return Rule(self.eps, self.momentum, renorm_after=float(self.warmup))
