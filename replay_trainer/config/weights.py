"""Every default weight of a loss on replay rows. The benchmarks named here chose them, on validation rows."""

from typing import NamedTuple


class ReplayWeights(NamedTuple):
    """`replay_weight` for replay rows' cross-entropy, and `replay_kl_weight` for their KL from the teacher."""

    label: float
    kl: float


# For a loss that is one mean over all of a step's tokens, by benchmarks/frontier.py.
PLAIN_REPLAY = ReplayWeights(label=1.0, kl=0.0)
SELF_REPLAY = ReplayWeights(label=0.0, kl=3.0)
KEEP_BUDGET = ReplayWeights(label=0.5, kl=3.0)

# For separate means over new and replay tokens, by benchmarks/protection.py and benchmarks/repair.py.
AUTO = ReplayWeights(label=0.12, kl=0.5)
REPAIR_WITH_OLD_DATA = ReplayWeights(label=0.21, kl=1.4)
REPAIR_WITH_SELF_REPLAY = ReplayWeights(label=0.0, kl=0.5)
# `lwf_weight` in a repair, for the KL from the tuned model on new rows that have exact answers.
REPAIR_TUNED_KL = 1.0
# A factor on `AUTO` under DPO, KTO and GRPO, whose own gradients are small and easily drowned.
PREFERENCE_FACTOR = 0.3
# `lwf_weight` for a model that cannot write rows. Below 1, the true label stays the likeliest at the optimum.
AUTO_LWF = 0.5
# `step_scale` under an optimizer that divides by the gradient's size.
AUTO_STEP_SCALE = 1.4
# A factor on the KL at an answer's first token, which decides whether it is written in the training format.
FIRST_TOKEN_FACTOR = 6.0
