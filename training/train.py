"""python -m training.train FOLDER: trains the model, and writes its checkpoint there."""

import time
from pathlib import Path
from random import Random

import click
import torch
from tokenizers import Tokenizer
from torch.nn import functional

from training.examples import IGNORED, Example, Examples
from training.export import export, padded_size
from training.network import Batch, Network
from training.tokenizer import train_tokenizer

EXAMPLES_PER_STEP = 16
MUON_RATE, ADAM_RATE = 0.004, 0.003
WARM_UP_STEPS, COOLING_SHARE = 100, 0.5
COPYING_STEPS, BRIEF_STEPS = 1200, 4000
SAVE_INTERVAL = 200
STATE_VERSION = 1


def _optimizers(network: Network) -> list[torch.optim.Optimizer]:
    matrices = [weight for weight in network.layers.parameters() if weight.ndim == 2]
    others = [network.embedding.weight, *(weight for weight in network.parameters() if weight.ndim == 1)]
    return [
        torch.optim.Muon(matrices, MUON_RATE, weight_decay=0.05),
        torch.optim.AdamW(others, ADAM_RATE, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]


def _lesson(tokenizer: Tokenizer, rng: Random, step: int) -> list[Example]:
    """Copying comes first: once the heads have settled on counting positions, it is slow to learn."""
    examples = Examples(tokenizer, rng, brief=step <= BRIEF_STEPS)
    if step <= COPYING_STEPS:
        return [examples.opening() for _ in range(2 * EXAMPLES_PER_STEP)]
    drawn = [examples.draw() for _ in range(EXAMPLES_PER_STEP)]
    if step > BRIEF_STEPS and step % 8 == 0:
        drawn.append(examples.long_prompt())
    return drawn


def _loss(network: Network, batch: Batch, bfloat16: bool) -> torch.Tensor:
    """The masked-diffusion loss, with every masked token weighted alike."""
    with torch.autocast(batch.inputs.device.type, torch.bfloat16, enabled=bfloat16):
        logits = network(batch)
    return functional.cross_entropy(logits.float(), batch.targets, ignore_index=IGNORED)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--steps", type=click.IntRange(1), default=14_000)
@click.option("--seed", default=0)
@click.option("--device", default="cuda" if torch.cuda.is_available() else "cpu")
@click.option("--bfloat16/--float32", default=True, help="bfloat16 is slow on a CPU that lacks it.")
@click.option("--compile", "compiled", is_flag=True, help="Faster, but needs a C++ compiler.")
@click.option("--state", type=click.Path(dir_okay=False, path_type=Path), help="Save here, and resume.")
def main(
    folder: Path, steps: int, seed: int, device: str, bfloat16: bool, compiled: bool, state: Path | None
) -> None:
    torch.manual_seed(seed)
    tokenizer = train_tokenizer()
    network = Network(padded_size(tokenizer), compiled).to(device)
    optimizers = _optimizers(network)
    parts: list[Network | torch.optim.Optimizer] = [network, *optimizers]
    done = 0
    if state and state.exists():
        saved = torch.load(state, device)
        if saved.get("version") != STATE_VERSION:
            raise click.ClickException(f"{state} is not a training state of version {STATE_VERSION}")
        done = saved["step"]
        for part, values in zip(parts, saved["parts"], strict=True):
            part.load_state_dict(values)

    losses = []
    for step in range(done + 1, steps + 1):
        # Seeded by the step, so that a resumed run sees the same text.
        examples = _lesson(tokenizer, Random(f"{seed} {step}"), step)
        loss = _loss(network, Batch.of(examples, torch.device(device)), bfloat16)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        scale = min(1, step / WARM_UP_STEPS, (steps + 1 - step) / (steps * COOLING_SHARE))
        for optimizer, rate in zip(optimizers, (MUON_RATE, ADAM_RATE), strict=True):
            optimizer.param_groups[0]["lr"] = rate * scale
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        if step % SAVE_INTERVAL == 0 or step == steps:
            click.echo(
                f"step {step}: loss {sum(losses) / len(losses):.4f}, {time.process_time():.0f} s of CPU"
            )
            losses.clear()
            export(network, tokenizer, folder)
            if state:
                saved = {"version": STATE_VERSION, "step": step, "parts": [p.state_dict() for p in parts]}
                torch.save(saved, partial := state.with_name(f"{state.name}.partial"))
                partial.replace(state)


if __name__ == "__main__":
    main()
