"""Train a small GPT on the characters of a text file, and write more text like it."""

import argparse
import math
from collections import Counter
from pathlib import Path

import numpy as np

import singe
from singe import Tensor, data, nn, optim, train

HEADS, BATCH_SIZE, ACCUMULATE = 4, 16, 2


class Gpt(nn.Module):
    """Score each next character: ids [batch, length] -> logits [batch, length, alphabet]."""

    def __init__(self, alphabet: str, width: int, layers: int) -> None:
        self.alphabet = alphabet  # recorded in the run, which won't resume with another
        self.embedding = nn.Embedding(len(alphabet), width).map(lambda _, table: table / width**0.5)
        rotary = nn.RotaryPositions(width // HEADS)
        self.blocks = [
            nn.TransformerEncoderLayer(
                width, HEADS, 4 * width, 0.0, "gelu", norm_first=True, rotary=rotary
            )
            for _ in range(layers)
        ]
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, is_causal=True)
        return nn.linear(self.norm(x), self.embedding.weight)  # tied to the embedding


def step(model: Gpt, ids: Tensor) -> train.Output:
    return train.Output(nn.cross_entropy(model(ids[:, :-1]), ids[:, 1:], axis=-1))


@singe.jit
def advance(model: Gpt, window: Tensor, temperature: float) -> Tensor:
    """Sample a character and slide the window. Its shape is constant, so this compiles once."""
    logits = model(window[None])[:, -1]
    return singe.concat([window[1:], singe.random.categorical(logits=logits / temperature)])


def ngram_loss(text: str, cut: int, order: int = 7, discount: float = 0.9) -> float:
    """The loss on the text after `cut` of an interpolated Kneser-Ney model fitted before it."""
    counts = longer = Counter(text[end - order : end] for end in range(order, cut + 1))
    for _ in range(order - 1):  # lower orders count distinct preceding characters
        longer = Counter(gram[1:] for gram in longer)
        counts.update(longer)
    totals = Counter(gram[:-1] for gram in counts.elements())
    followers = Counter(gram[:-1] for gram in counts)
    uniform = 1 / len(set(text))

    def chance(gram: str) -> float:
        shorter, context = chance(gram[1:]) if gram[1:] else uniform, gram[:-1]
        mass = max(counts[gram] - discount, 0) + discount * followers[context] * shorter
        return mass / totals[context] if totals[context] else shorter

    grams = (text[end - order : end] for end in range(cut + 1, len(text) + 1))
    return -sum(math.log(chance(gram)) for gram in grams) / (len(text) - cut)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file; its last tenth is held out")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--width", type=int, default=128, help="a multiple of 8")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--context", type=int, default=64, help="in characters")
    parser.add_argument("--prompt", default="", help="the start of the sample")
    parser.add_argument("--length", type=int, default=400, help="characters to sample")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--out", help="the run's folder; give it again to continue the run")
    args = parser.parse_args()
    for name in ("epochs", "width", "layers", "context", "temperature"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name} must be above 0")
    if args.width % (2 * HEADS):
        parser.error(f"--width must be a multiple of {2 * HEADS}")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    if len(text) < (least := 10 * (args.context + 1)):
        parser.error(f"{args.text} has {len(text)} characters, and this context needs {least}")
    alphabet = "".join(sorted(set(text)))
    if unknown := set(args.prompt) - set(alphabet):
        parser.error(f"the prompt has {min(unknown)!r}, which is not in {args.text}")

    index = {char: number for number, char in enumerate(alphabet)}
    ids, cut = np.array([index[char] for char in text]), len(text) * 9 // 10
    training = data.window(ids[:cut], args.context + 1, stride=args.context)
    held_out = data.window(ids[cut:], args.context + 1, stride=args.context)
    loader = data.DataLoader(training, BATCH_SIZE, shuffle=True)
    updates = args.epochs * math.ceil(len(loader) / ACCUMULATE)
    rule = optim.Muon(
        lr=optim.WarmupCosine(peak=0.01, warmup=updates // 20, total=updates),
        clip_norm=1.0,
        groups={"embedding": {"adamw": True}},
    )
    singe.seed(0)
    model = Gpt(alphabet, args.width, args.layers)
    learner = train.Learner(
        model, rule, step=step, epochs=args.epochs, accumulate=ACCUMULATE, directory=args.out
    )
    model = learner.fit(loader, data.DataLoader(held_out, BATCH_SIZE))

    # Pad a short prompt on the left with the end of the text.
    window = singe.tensor([index[char] for char in (text + args.prompt)[-args.context :]])
    print(args.prompt, end="")
    for _ in range(args.length):
        window = advance(model, window, args.temperature)
        print(alphabet[window[-1].item()], end="", flush=True)
    print("\n\nHeld-out loss, in nats a character")
    print(f"  GPT:    {learner.history[-1]['valid/loss']:.3f}")
    print(f"  7-gram: {ngram_loss(text, cut):.3f}")


if __name__ == "__main__":
    try:
        main()
    except singe.SingeError as error:
        raise SystemExit(f"error: {error}") from None
