"""Where the diagnosis draws its lines. Effects are relative L2 distances between outputs, like the gap."""

# A gap below this is small: in the study's twenty settings, BN never lost to LayerNorm under it.
GAP = 0.1

# The smallest effect that is named as a cause.
PADDING = 0.05
NOISE = 0.05
COMPOSITION = 0.08  # Batches that differ by length or by content, position, and norms shared between depths.
DRIFT = 0.15  # Running statistics trail the weights a little in any model that is still learning.
LEAK = 0.01

# The eval loss counts as worse when it exceeds the loss on batch statistics by this fraction and by
# two standard errors. The gap then costs something, and this much of an effect is enough to be named.
LOSS = 0.05
EFFECT_WHEN_COSTLY = 0.02

# Every batch norm has sampling noise. Batches are too small when it alone gives some layer this mean TID
# (as 25 independent tokens would), half of that with no more than FEW_SAMPLES in a batch, or opens this gap.
SMALL_BATCH_TID = 0.2
FEW_SAMPLES = 4
SMALL_BATCH_GAP = 0.4

# A systematic effect must be this many times what sampling noise would produce.
COMPOSITION_OVER_NOISE = 2.0
DRIFT_OVER_NOISE = 1.5  # In the output,
LAYER_DRIFT_OVER_NOISE = 3.0  # and in the statistics of some layer.

# Length is named when it predicts this share of the squared difference between batches.
LENGTH_SHARE = 0.5

# Position is named at this TID between the first half of each sequence and the whole of it.
POSITION_TID = 0.3

# Stale statistics or other data, judged by each layer's offset: its TID, both kinds together.
ENTRY_SHARE = 0.15  # Stale if the first norm's offset is noise, and under this share of the worst.
TOKEN_RESIDUE = 0.7  # Other data if random tokens leave under this share of the summed offsets.
TOTAL_RESIDUE = 0.1  # Other data if a scale and shift of the inputs leaves under this share of them,
DATA_RESIDUE = 0.35  # or halves them and leaves under this share in every layer.
FITTING_OFFSET = 0.12  # A layer fits when its offset is under this, whatever it was before.
STALE_RESIDUE = 0.6  # Stale if a free search over the inputs leaves more than this share, on average.
