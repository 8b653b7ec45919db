"""Takes each step's memory gradients before it, and projects its own gradient after its last backward pass."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch

from replay_trainer.config import ReplayConfig
from replay_trainer.data.batching import Pass
from replay_trainer.data.plan import NEW, ReplayCycle
from replay_trainer.data.sources import MOST_PREPARED_ROWS, Source
from replay_trainer.distributed.copies import has_engine
from replay_trainer.methods.projection import project
from replay_trainer.scoped import private_rng
from replay_trainer.trainers.mixing import Mixer


def check_can_project(trainer: Any) -> None:
    if has_engine(trainer):
        raise ValueError(
            "gradient_projection needs several whole gradients between two optimizer steps, which DeepSpeed and FSDP2 "
            "do not keep. Use DDP, with LoRA if the model is large, or use replay alone."
        )
    if any(word in trainer.args.optim.value for word in ("lomo", "layerwise")):
        raise ValueError(f"gradient_projection cannot work with {trainer.args.optim.value}, which steps in backward.")


class Projector:
    """All ranks call each method together. A step's memory rows depend on its number alone."""

    def __init__(self, main: Mixer, sources: Sequence[Source], config: ReplayConfig) -> None:
        if streams := [source.name for source in sources if source.size is None]:
            raise ValueError(
                f"gradient_projection draws on a small, fixed memory, but {streams} are streams, or have over "
                f"{MOST_PREPARED_ROWS:,} rows to tokenize. Take a sample."
            )
        self.trainer, self.kind, self._rows = main.trainer, config.gradient_projection, config.projection_rows
        weighted = ReplayConfig(replay_source_weights=config.replay_source_weights)
        self.mixer = Mixer(main.trainer, sources, weighted, 0.0, main.sources[NEW])
        sizes, shares = [source.size or 0 for source in sources], self.mixer.shares
        alone = [[float(other == index) for other in range(len(sizes))] for index, share in enumerate(shares) if share]
        self._constraints = [
            (ReplayCycle(sizes, own, self.mixer.seed), sum(size for size, on in zip(sizes, own, strict=True) if on))
            for own in (alone if self.kind == "gem" else [shares])
        ]
        self.projected_steps = 0
        self._memories: list[torch.Tensor] = []

    def begin(self, projected_steps: int) -> None:
        self.projected_steps, self._memories = projected_steps, []

    @property
    def rows(self) -> int:
        return self._rows or self.mixer.shape.rows

    def _parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.trainer.model.parameters() if parameter.requires_grad]

    def take_memories(self, backward: Callable[[Pass, float], Any]) -> None:
        """Once a step. `backward` adds the gradient of a pass's mean loss times a factor, and syncs no ranks."""
        if self._memories:
            return
        mixer, step, parameters = self.mixer, self.trainer.state.global_step, self._parameters()
        batcher, shape = mixer.batcher(), mixer.shape
        self._memories = [found.new_zeros(len(self._constraints), found.numel()) for found in parameters]
        for index, (cycle, size) in enumerate(self._constraints):
            draws = list(islice(cycle.draws(step * min(self.rows, size)), min(self.rows, size)))
            with private_rng(mixer.seed, step, index):
                passes = [batch for orders in batcher.deal(draws, shape, {}) for batch in batcher[orders]]
            tokens = [0 if batch.filler else sum(batch.tokens) for batch in passes]
            total = max(int(mixer.ranks.sum(torch.tensor(sum(tokens)))), 1)
            for batch, own in zip(passes, tokens, strict=True):
                backward(batch, own / total)
            for parameter, memory in zip(parameters, self._memories, strict=True):
                if parameter.grad is not None:
                    memory[index], parameter.grad = parameter.grad.flatten(), None
        for index, memory in enumerate(self._memories):
            self._memories[index] = mixer.ranks.sum(memory)

    def project(self) -> None:
        """DDP has by now given every rank the whole step's gradient. Clipping and the loss scale only rescale it."""
        gradients, memories = [], []
        for parameter, memory in zip(self._parameters(), self._memories, strict=True):
            if parameter.grad is None and memory.any():  # Unused in this step, as an expert may be.
                parameter.grad = torch.zeros_like(parameter)
            if parameter.grad is not None:
                gradients.append(parameter.grad)
                memories.append(memory)
        self.projected_steps += project(gradients, memories)
        self._memories = []

    def settings(self) -> dict[str, Any]:
        return {"gradient_projection": self.kind, "projection_rows": self.rows}

    def identity(self) -> dict[str, Any]:
        memory = {source.name: source.fingerprint for source in self.mixer.sources[1:]}
        return self.settings() | {"the memory's rows": memory, "the memory's shares": self.mixer.shares}
