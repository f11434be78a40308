"""Recover known style weights from the continuations of a small language model.

The expert is distilgpt2, tilted by exp(STYLE . features) over whole continuations. Its texts are
drawn exactly, by rejection. The fit sees only their features, and those of separate, untilted
continuations of the same prompts.

    pip install torch "transformers>=5.27"
    python examples/style_weights.py

The first run downloads the model, about 350 MB.
"""

import argparse

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastirl

MODEL_NAME = "distilbert/distilgpt2"
PROMPTS = ("The old house was", "Yesterday the mayor said", "When we got to the station")
STYLE = pd.Series({"comma": 0.6, "first person": -0.7, "long word": 0.5, "full stop": 0.0})
TOKEN_COUNT, BATCH_SIZE = 8, 200


def compute_features(text: str) -> dict[str, bool]:
    words = [word.strip(".,;:!?\"'").lower() for word in text.split()]
    return {
        "comma": "," in text,
        "first person": any(word in ("i", "me", "my", "we", "us", "our") for word in words),
        "long word": any(len(word) >= 8 for word in words),
        "full stop": "." in text,
    }


class LanguageModel:
    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
        self.network = AutoModelForCausalLM.from_pretrained(MODEL_NAME).eval()

    def sample_continuations(self, count: int) -> pd.DataFrame:
        """Return `count` continuations of each prompt: the prompt, the text and its features."""
        rows = [
            {"prompt": prompt, "text": text, **compute_features(text)}
            for prompt in PROMPTS
            for start in range(0, count, BATCH_SIZE)
            for text in self._sample_batch(prompt, min(BATCH_SIZE, count - start))
        ]
        return pd.DataFrame(rows)

    @torch.inference_mode()
    def _sample_batch(self, prompt: str, count: int) -> list[str]:
        # The prompt is read once, and then shared by the whole batch.
        output = self.network(self.tokenizer(prompt, return_tensors="pt").input_ids)
        output.cache.batch_repeat_interleave(count)
        logits, tokens = output.logits[:, -1].expand(count, -1), []
        while True:
            cumulative = logits.softmax(dim=1).cumsum(dim=1)
            tokens.append(torch.searchsorted(cumulative, torch.rand(count, 1) * cumulative[:, -1:]))
            if len(tokens) == TOKEN_COUNT:
                return self.tokenizer.batch_decode(torch.cat(tokens, dim=1))
            output = self.network(tokens[-1], cache=output.cache)
            logits = output.logits[:, -1]


def main() -> None:
    parser = argparse.ArgumentParser(description="Recover style weights from distilgpt2.")
    parser.add_argument("--draws", type=int, default=600, help="continuations of each prompt")
    count = parser.parse_args().draws
    torch.manual_seed(0)
    language_model = LanguageModel()

    draws = language_model.sample_continuations(count)
    proposals = language_model.sample_continuations(count)
    # Features are 0 or 1, so no text scores above the sum of the positive weights.
    acceptance_probabilities = np.exp(
        proposals[STYLE.index].astype(float) @ STYLE - STYLE.clip(lower=0).sum()
    )
    accepted = proposals[np.random.default_rng(0).random(len(proposals)) < acceptance_probabilities]
    for prompt, text in accepted.groupby("prompt")["text"].first().items():
        print(repr(f"{prompt}{text}"))

    model = fastirl.Sampled(draws, starts="prompt", names=STYLE.index)
    fit = fastirl.fit(model, model.demonstrations(accepted, starts="prompt"))
    print(f"\n{fit.summary()}\n")
    print(fit.conf_int().assign(estimate=fit.theta, truth=STYLE).round(2))


if __name__ == "__main__":
    main()
