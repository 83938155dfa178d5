"""LLaDA's transformer, in a form that trains quickly on a CPU."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from training.examples import IGNORED, Example

WIDTH, MLP_WIDTH, LAYERS, HEADS = 128, 192, 4, 4
HEAD_SIZE = WIDTH // HEADS
ROPE_THETA, NORM_EPS = 10_000.0, 1e-5
_MOST_PADDING = 1.3  # a group's longest example, over its shortest


def _rounded(size: int, step: int) -> int:
    """Sizes are kept few, because the CPU's matrix library compiles a kernel for each."""
    return -(-size // step) * step


@dataclass
class Batch:
    """Examples end to end. Those of like length form a group, padded to one length for attention."""

    inputs: Tensor
    positions: Tensor
    scored: Tensor  # the rows that need logits
    targets: Tensor  # of those rows
    key_biases: list[Tensor]  # [examples, 1, 1, length] for each group

    @classmethod
    def of(cls, examples: list[Example], device: torch.device) -> "Batch":
        groups: list[list[Example]] = []
        for example in sorted(examples, key=lambda example: -len(example.inputs)):
            if not groups or len(groups[-1][0].inputs) > _MOST_PADDING * len(example.inputs) + 8:
                groups.append([])
            groups[-1].append(example)
        inputs, targets, positions, biases = [], [], [], []
        for group in groups:
            length, rows = _rounded(len(group[0].inputs), 16), []
            for example in group:
                padding = length - len(example.inputs)
                inputs += example.inputs + [0] * padding
                targets += example.targets + [IGNORED] * padding
                positions += example.positions + [0] * padding
                rows.append(example.log_counts + [-torch.inf] * padding)
            biases.append(torch.tensor(rows, device=device)[:, None, None])
        if spare := _rounded(len(inputs), 128) - len(inputs):
            inputs, targets, positions = (
                inputs + [0] * spare,
                targets + [IGNORED] * spare,
                positions + [0] * spare,
            )
            biases.append(torch.zeros(spare // 16, 1, 1, 16, device=device))
        scored = sorted(range(len(targets)), key=lambda row: targets[row] == IGNORED)
        del scored[_rounded(len(targets) - targets.count(IGNORED), 128) :]
        column = partial(torch.tensor, device=device)
        return cls(column(inputs), column(positions), column(scored), column(targets)[scored], biases)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, NORM_EPS), nn.RMSNorm(WIDTH, NORM_EPS)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.output = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate_and_up = nn.Linear(WIDTH, 2 * MLP_WIDTH, bias=False)
        self.down = nn.Linear(MLP_WIDTH, WIDTH, bias=False)
        nn.init.zeros_(self.down.weight)
        # Attention starts out passing on what it looks at, or copying takes very long to be found.
        with torch.no_grad():
            value = nn.init.orthogonal_(self.qkv.weight[2 * WIDTH :], gain=0.7)
            self.output.weight.copy_(0.5 * value.T)


def _project(layer: Layer, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def rotate(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    query, key, value = layer.qkv(layer.attention_norm(hidden)).view(-1, 3, HEADS, HEAD_SIZE).unbind(1)
    return (rotate(query) * HEAD_SIZE**-0.5).to(value.dtype), rotate(key).to(value.dtype), value.contiguous()


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Spelled out: on a CPU, PyTorch's fused attention is several times slower in bfloat16."""
    shape = len(bias), -1, HEADS, HEAD_SIZE
    query, key, value = (rows.view(shape).transpose(1, 2) for rows in (query, key, value))
    weights = (query @ key.mT).add_(bias.to(query.dtype)).softmax(-1)
    return (weights @ value).transpose(1, 2).reshape(-1, WIDTH)


def _mix(layer: Layer, hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + layer.output(attended)
    gate, up = layer.gate_and_up(layer.mlp_norm(hidden)).chunk(2, -1)
    mixed: Tensor = hidden + layer.down(functional.silu(gate) * up)
    return mixed


class Network(nn.Module):
    """The head shares the embedding's weights, which makes copying a token easy to learn."""

    def __init__(self, vocab_size: int, compiled: bool = False) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.3)
        self.stack = [Layer() for _ in range(LAYERS)]
        self.layers = nn.ModuleList(self.stack)
        self.final_norm = nn.RMSNorm(WIDTH, NORM_EPS)
        nn.init.constant_(self.final_norm.weight, 0.4)
        self._project = torch.compile(_project, dynamic=True) if compiled else _project
        self._mix = torch.compile(_mix, dynamic=True) if compiled else _mix

    def forward(self, batch: Batch) -> Tensor:
        """The logits of the scored rows."""
        exponents = torch.arange(0, HEAD_SIZE, 2, device=batch.inputs.device) / HEAD_SIZE
        angles = batch.positions[:, None, None] * ROPE_THETA**-exponents
        cos, sin = angles.cos(), angles.sin()
        sizes = [bias.numel() for bias in batch.key_biases]
        hidden = self.embedding(batch.inputs)
        for layer in self.stack:
            heads = (rows.split(sizes) for rows in self._project(layer, hidden, cos, sin))
            attended = torch.cat([_attend(*group) for group in zip(*heads, batch.key_biases, strict=True)])
            hidden = self._mix(layer, hidden, attended)
        return functional.linear(self.final_norm(hidden[batch.scored]), self.embedding.weight)
