"""The gradient of a cross-entropy and a KL together, from one pass through the output layer, in tiles."""

from dataclasses import replace

import torch

from replay_trainer.scoring.logits import Logits

# Tokens by vocabulary entries in one tile: within the cache on a CPU, large enough to fill a GPU.
_HEIGHT, _CPU_WIDTH, _ACCELERATOR_WIDTH = 512, 1024, 16384
# A part of the vocabulary, its exponentials, their shift, and what makes them probabilities.
Tile = tuple[slice, torch.Tensor, torch.Tensor, torch.Tensor]


class TiledGradient:
    """Keeps the room for one row of tiles between calls. Neither loss's value is needed, so neither is found."""

    def __init__(self) -> None:
        self._room: dict[tuple[bool, int], torch.Tensor] = {}

    def backward(
        self, student: Logits, ids: torch.Tensor, label_factor: float, teacher: Logits, kl_factor: float
    ) -> None:
        """Of each token's cross-entropy times `label_factor`, plus its KL from `teacher` times `kl_factor`."""
        if student.weight is None or teacher.weight is None:
            ours = student[:].log_softmax(1)
            loss = label_factor * torch.nn.functional.nll_loss(ours, ids, reduction="sum")
            (loss - kl_factor * (teacher[:].softmax(1) * ours).sum()).backward()
            return
        trained = [
            one for one in (student.hidden, student.weight, student.bias) if one is not None and one.requires_grad
        ]
        gradients = {id(one): torch.zeros_like(one, dtype=torch.float32) for one in trained}
        with torch.no_grad():
            for start in range(0, len(ids), _HEIGHT):
                self._add(student, ids, slice(start, start + _HEIGHT), (label_factor, kl_factor), teacher, gradients)
        with torch.autocast(ids.device.type, enabled=False):
            torch.autograd.backward(trained, [gradients[id(one)].to(one.dtype) for one in trained])

    def _chances(self, logits: Logits, tokens: slice, is_teacher: bool) -> list[Tile]:
        assert logits.weight is not None
        hidden, tiles = logits.hidden[tokens], []
        width = _CPU_WIDTH if hidden.device.type == "cpu" else _ACCELERATOR_WIDTH
        for start in range(0, len(logits.weight), width):
            part = slice(start, start + width)
            found = replace(
                logits, weight=logits.weight[part], bias=None if logits.bias is None else logits.bias[part]
            )[tokens]
            if (is_teacher, start) not in self._room:
                self._room[is_teacher, start] = found.new_empty(_HEIGHT, found.shape[1])
            peak = found.amax(1, keepdim=True)
            tile = torch.exp(found.sub_(peak), out=self._room[is_teacher, start][: len(hidden)])
            tiles.append((part, tile, peak, tile.sum(1, keepdim=True).log_().add_(peak)))
        total = torch.cat([own for *_, own in tiles], 1).logsumexp(1, keepdim=True)
        return [(part, tile, peak, (peak - total).exp()) for part, tile, peak, _ in tiles]

    def _add(
        self,
        student: Logits,
        all_ids: torch.Tensor,
        tokens: slice,
        factors: tuple[float, float],
        teacher: Logits,
        gradients: dict[int, torch.Tensor],
    ) -> None:
        assert student.weight is not None
        on_label, on_kl = (student.scale * factor for factor in factors)
        hidden, ids = student.hidden[tokens], all_ids[tokens, None]
        to_hidden, to_weight, to_bias = (
            gradients.get(id(one)) for one in (student.hidden, student.weight, student.bias)
        )
        sides = self._chances(student, tokens, False), self._chances(teacher, tokens, True)
        for (part, tile, peak, share), (_, chances, _, own) in zip(*sides, strict=True):
            bend = None if student.cap is None else 1 - ((tile.log() + peak) / student.cap).square()
            slope, columns = tile.mul_(share * (on_label + on_kl)), ids - part.start
            slope.addcmul_(chances.to(slope.device), own.to(slope.device), value=-on_kl)
            is_here = (columns >= 0) & (columns < slope.shape[1])
            slope.scatter_add_(1, columns * is_here, is_here * -on_label)
            slope = slope if bend is None else slope.mul_(bend)
            if to_hidden is not None:
                to_hidden[tokens] += slope.to(student.weight.dtype) @ student.weight[part]
            if to_weight is not None:
                to_weight[part] += slope.T.to(hidden.dtype) @ hidden
            if to_bias is not None:
                to_bias[part] += slope.sum(0)
