"""Loads the adapters of --lora-modules, and a draft adapter, into the stacks that the LoRA kernels read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import accumulate, product

import torch
from torch import Tensor

from sangam.core.errors import ConfigError
from sangam.kernels.lora.tables import CHUNK, AdapterScratch, AdapterStack
from sangam.models.families import FAMILIES
from sangam.models.lora.adapter import Adapter, Change
from sangam.models.sharding import own_part, shard_of
from sangam.models.spec import ModelSpec
from sangam.models.stored import StoredTensors
from sangam.models.weights import META, Weights, checkpoint_shapes

Place = tuple[int | None, str]  # of a linear layer: its transformer layer, if any, and its name there
_Factors = Iterator[tuple[Place, str, Change, Tensor, Tensor]]  # each change, with its A and its scaled B

# For a matrix of the checkpoint: the linear layer that holds it, its number there, and how many that holds.
_HELD_IN = {
    "query": ("qkv", 0, 3),
    "key": ("qkv", 1, 3),
    "value": ("qkv", 2, 3),
    "qkv": ("qkv", 0, 1),
    "output": ("output", 0, 1),
    "gate": ("gate_up", 0, 2),
    "up": ("gate_up", 1, 2),
    "down": ("down", 0, 1),
    "head": ("head", 0, 1),
}
_SLAB_ROWS = 2048


class AdapterWeights:
    """One rank's part of every adapter. A layer that none of them changes has no stack.

    A is sharded where the layer's inputs are, and B where its outputs are. So the ranks' terms add up as
    those of the base's weights do, and adapters need no collective of their own.
    """

    def __init__(
        self,
        adapters: Sequence[Adapter],
        spec: ModelSpec,
        dtype: torch.dtype,
        device: torch.device,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self.adapters, self._whole, self._rank, self._ranks = adapters, spec, rank, ranks
        self._spec, self._like = shard_of(spec, rank, ranks), torch.empty(0, dtype=dtype, device=device)
        targets = Weights(spec, dtype, META, rank=rank, ranks=ranks).by_checkpoint_name()
        self._shapes = {name: target.shape for name, target in targets.items()}
        self._embedding, self._head = FAMILIES[spec.architecture].embedding_and_head
        if rank == 0:
            self._shapes[self._head] = self._shapes[self._embedding]  # even if the two are tied
        shapes = {**checkpoint_shapes(spec), self._head: checkpoint_shapes(spec)[self._embedding]}

        chunks: dict[Place, list[int]] = defaultdict(lambda: [0] * len(adapters))
        examples: dict[Place, tuple[str, Change]] = {}
        for number, adapter in enumerate(adapters):
            if not adapter.random:
                adapter.check_shapes(shapes)
            for place, name, change in self._changes(adapter):
                chunks[place][number] = max(chunks[place][number], -(-change.rank // CHUNK))
                examples[place] = name, change
        self.stacks = {place: self._new_stack(chunks[place], *examples[place]) for place in chunks}

    @property
    def nbytes(self) -> int:
        return sum(stack.a.nbytes + stack.b.nbytes for stack in self.stacks.values())

    def step_buffers(self, rows: int, like: Tensor) -> tuple[Tensor, AdapterScratch]:
        """Room for a step's normed rows, and for the kernels' own work."""
        chunks = max((stack.most_chunks for stack in self.stacks.values()), default=0)
        scratch = AdapterScratch.new(rows, chunks, len(self.adapters), like)
        return like.new_empty(rows, self._spec.hidden_size), scratch

    def step_bytes(self, rows: int) -> int:
        normed, scratch = self.step_buffers(rows, self._like.to(META))
        return sum(buffer.nbytes for buffer in (normed, *scratch))

    def load(self) -> None:
        for number, adapter in enumerate(self.adapters, 1):
            for place, name, change, a, b in self._drawn(adapter) if adapter.random else self._read(adapter):
                self._store(self.stacks[place], number, name, change, a, b)

    def check_copies(self, weights: Weights) -> None:
        """PEFT saves the base's LM head with an adapter that targets it. It must be the one that we serve."""
        for adapter, (name, served) in product(
            self.adapters, {self._embedding: weights.embedding, self._head: weights.head}.items()
        ):
            change = adapter.changes.get(name)
            if change is None or not (key := change.trained or change.base):
                continue
            with closing(StoredTensors(adapter.folder, [adapter.file])) as stored:
                for start in range(0, len(served), _SLAB_ROWS):
                    slab = slice(start, start + _SLAB_ROWS)
                    rows = served[slab] if isinstance(served, Tensor) else served.read(slab)
                    # Either may have been rounded to bfloat16 or float16.
                    if not stored.read(key, slab).to(rows).allclose(rows, rtol=2**-7, atol=1e-7):
                        raise ConfigError(
                            f"--lora-modules: {adapter.file} has a {name} of its own (modules_to_save); "
                            "such an adapter can only be merged: serve it as MODEL"
                        )

    def _changes(self, adapter: Adapter) -> Iterator[tuple[Place, str, Change]]:
        """Those of its low-rank changes that this rank has a part of."""
        for name, change in adapter.changes.items():
            if change.a and name in self._shapes:
                yield (change.layer, _HELD_IN[change.part][0]), name, change

    def _new_stack(self, chunks: list[int], name: str, change: Change) -> AdapterStack:
        """`name` is any of the layer's matrices."""
        spec, parts, (outputs, inputs) = self._spec, _HELD_IN[change.part][2], self._shapes[name]
        return AdapterStack(
            self._like.new_zeros(sum(chunks), parts, CHUNK, inputs),
            self._like.new_zeros(sum(chunks), CHUNK, spec.qkv_size if parts == 3 else parts * outputs),
            self._like.new_tensor([0, 0, *accumulate(chunks)], dtype=torch.int32),
            max(chunks),
            (spec.query_size, spec.query_size + spec.kv_size) if parts == 3 else None,
        )

    def _read(self, adapter: Adapter) -> _Factors:
        with closing(StoredTensors(adapter.folder, [adapter.file])) as stored:
            for place, name, change in self._changes(adapter):
                assert change.a and change.b
                b = (stored.read(change.b).float() * change.scale).to(self._like.dtype)
                if not b.isfinite().all():
                    raise ConfigError(f"{adapter.file}: {change.b} overflows; choose a wider --dtype")
                yield place, name, change, stored.read(change.a, fits=b.dtype), b

    def _drawn(self, adapter: Adapter) -> _Factors:
        """The same on every worker and rank."""
        generator = torch.Generator().manual_seed(0)
        for place, name, change in self._changes(adapter):
            outputs, inputs = checkpoint_shapes(self._whole)[name]
            a, b = (
                0.02 * torch.randn(shape, generator=generator)
                for shape in ((change.rank, inputs), (outputs, change.rank))
            )
            yield place, name, change, a, b

    def _store(
        self, stack: AdapterStack, number: int, name: str, change: Change, a: Tensor, b: Tensor
    ) -> None:
        whole = [len(b), a.shape[1]]
        rows, columns = own_part(self._whole, name, whole, self._shapes[name], self._rank, self._ranks)
        a, b = a[:, columns], torch.cat([b[part] for part in rows]).T
        part = _HELD_IN[change.part][1]
        for chunk, start in enumerate(range(0, change.rank, CHUNK), int(stack.starts[number])):
            ranks = min(CHUNK, change.rank - start)
            stack.a[chunk, part, :ranks] = a[start : start + ranks]
            stack.b[chunk, :ranks, stack.outputs_of(part)] = b[start : start + ranks]
