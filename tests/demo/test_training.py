"""The script that makes the bundled model."""

from random import Random

import pytest
import torch
from click.testing import CliRunner
from plain_model import PlainModel

from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
from sangam.models.locations import DEMO_FOLDER
from sangam.prepare.chats import turns_of
from sangam.text.chat import PLAIN_CHAT
from sangam.text.tokenizer import Tokenizer
from training import train
from training.examples import CONTEXT, IGNORED, Example, Examples
from training.export import export, padded_size
from training.network import Batch, Network
from training.tokenizer import MASK, render_chat, train_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer()


def test_it_trains_on_the_tokens_that_the_server_makes(tokenizer):
    turns = [
        ("system", "Be brief."),
        ("user", " Tell a story about Zoë 🦉\n"),
        ("assistant", "No"),
        ("user", "?"),
    ]
    messages = turns_of([{"role": role, "content": text} for role, text in turns])
    assert (
        Tokenizer(DEMO_FOLDER).encode_chat(messages, PLAIN_CHAT) == tokenizer.encode(render_chat(turns)).ids
    )


def test_only_masked_positions_are_scored(tokenizer):
    examples, mask = Examples(tokenizer, Random(0), brief=False), tokenizer.token_to_id(MASK)
    for draw in [examples.draw] * 300 + [examples.opening, examples.long_prompt] * 20:
        example = draw()
        scored = [
            token for token, target in zip(example.inputs, example.targets, strict=True) if target != IGNORED
        ]
        assert set(scored) == {mask}
        assert example.positions[-1] < CONTEXT


def test_a_checkpoint_gives_the_logits_of_the_network_that_wrote_it(tokenizer, tmp_path):
    torch.manual_seed(0)
    network = Network(padded_size(tokenizer))
    for weight in network.parameters():
        weight.data = (weight + 0.05 * torch.randn_like(weight)).bfloat16().float()
    export(network, tokenizer, tmp_path)
    assert open_checkpoint(Settings(model=str(tmp_path))).spec == open_checkpoint(Settings()).spec

    ids, places = torch.randint(900, (21,)), list(range(21))
    example = Example(ids.tolist(), ids.tolist(), places, [0.0] * 21)
    logits = network(Batch.of([example], torch.device("cpu")))[:21]
    torch.testing.assert_close(
        logits, PlainModel(tmp_path).forward(ids, places, places, {}), atol=1e-3, rtol=0
    )


def test_a_resumed_run_gives_the_same_weights(tmp_path):
    def weights_after(steps, *flags):
        arguments = [tmp_path, "--steps", steps, "--device", "cpu", "--float32", *flags]
        CliRunner().invoke(train.main, list(map(str, arguments)), catch_exceptions=False)
        return (tmp_path / "model.safetensors").read_bytes()

    state = "--state", tmp_path / "state.pt"
    assert weights_after(1, *state) != weights_after(2, *state) == weights_after(2)
