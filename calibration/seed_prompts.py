"""The seed prompts that a model continues to write its own calibration text."""

import random
from dataclasses import dataclass
from importlib.resources import files

import yaml

from quantkit.data.tokens import chat_affixes
from quantkit.models.tokenizer import Tokenizer


@dataclass(frozen=True)
class SeedPrompt:
    text: str
    chat: bool  # the start of a user's turn

    def tokens(self, tokenizer: Tokenizer) -> list[int]:
        return chat_affixes(tokenizer, self.text)[0] if self.chat else tokenizer.encode(self.text)


def choose_seed_prompts(count: int, rng: random.Random) -> list[SeedPrompt]:
    """A stratified sample of seed_prompts.yaml, which repeats no prompt before it has to."""
    queue = []
    for kind in yaml.safe_load((files(__package__) / "seed_prompts.yaml").read_bytes()):
        texts = rng.sample(kind["prompts"], len(kind["prompts"]))
        for i in range(count):
            prompt = SeedPrompt(texts[i % len(texts)], kind["chat"])
            queue.append(((i + 0.5) / kind["weight"], prompt))
    return [prompt for _, prompt in sorted(queue, key=lambda entry: entry[0])[:count]]
