"""Train a Wasserstein GAN with a gradient penalty on small grey images, and save some samples."""

import argparse
import math
from pathlib import Path

import numpy as np
from PIL import Image

import singe
from singe import Tensor, data, nn, optim

NOISE, BATCH_SIZE, CRITIC_STEPS, PENALTY = 32, 32, 3, 10
MIN_IMAGES, MAX_HELD_OUT = 100, 1000


def networks(height: int, width: int) -> tuple[nn.Module, nn.Module]:
    """A generator of images [batch, 1, height, width] in 0..1, and a critic that scores them."""
    small = (32, math.ceil(height / 4), math.ceil(width / 4))
    generator = nn.Sequential(
        *(nn.Linear(NOISE, 128), nn.ReLU()),
        *(nn.Linear(128, math.prod(small)), nn.ReLU(), nn.Unflatten(1, small)),
        *(nn.ConvTranspose2d(32, 16, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.ConvTranspose2d(16, 1, 4, stride=2, padding=1), nn.Sigmoid()),
        lambda images: images[..., :height, :width],
    )
    # No batch norm: the penalty is on each image's own gradient.
    critic = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.LeakyReLU(0.2), nn.Flatten()),
        *(nn.Linear(math.prod(small), 128), nn.LeakyReLU(0.2), nn.Linear(128, 1)),
    )
    return generator, critic


def draw(generator: nn.Module, count: int) -> Tensor:
    return generator(singe.random.normal((count, NOISE)))


@singe.jit(donate=("critic", "optimizer"))
def critic_step(
    critic: nn.Module, optimizer: optim.Optimizer, generator: nn.Module, images: Tensor
) -> tuple[nn.Module, optim.Optimizer, Tensor]:
    real = images[singe.random.randint((BATCH_SIZE,), 0, len(images))]
    fake = draw(generator.valid(), BATCH_SIZE)
    between = (real + singe.random.uniform((BATCH_SIZE, 1, 1, 1)) * (fake - real)).require_grad()
    # The loss contains a gradient, so `backward` takes second derivatives.
    slope = singe.grad(critic(between).sum(), between, create_graph=True)
    penalty = ((singe.vector_norm(slope, axis=(1, 2, 3)) - 1) ** 2).mean()
    distance = critic(real).mean() - critic(fake).mean()
    return *optimizer.step(critic, (PENALTY * penalty - distance).backward()), distance


@singe.jit(donate=("generator", "optimizer"))
def generator_step(
    generator: nn.Module, optimizer: optim.Optimizer, critic: nn.Module
) -> tuple[nn.Module, optim.Optimizer]:
    loss = -critic.valid()(draw(generator, BATCH_SIZE)).mean()
    return optimizer.step(generator, loss.backward())


def fit(images: Tensor, steps: int) -> nn.Module:
    generator, critic = networks(*images.shape[2:])
    generator_optimizer, critic_optimizer = (
        optim.Adam(lr=optim.Linear(initial=2e-3, total=updates), betas=(0.5, 0.9)).init(model)
        for model, updates in ((generator, steps), (critic, steps * CRITIC_STEPS))
    )
    for step in range(1, steps + 1):
        for _ in range(CRITIC_STEPS):
            critic, critic_optimizer, distance = critic_step(
                critic, critic_optimizer, generator, images
            )
        generator, generator_optimizer = generator_step(generator, generator_optimizer, critic)
        if step % 500 == 0:
            print(f"step {step} of {steps}: the critic's distance is {distance.item():.2f}")
    return generator.valid()


def gaussian_samples(images: Tensor, count: int) -> Tensor:
    """Sample a Gaussian with the pixels' mean and covariance, as random sums of centred images."""
    mean, weights = images.mean(0), singe.random.normal((count, len(images)))
    return (mean + singe.tensordot(weights, images - mean, axes=1) / len(images) ** 0.5).clip(0, 1)


def neighbour_accuracy(samples: Tensor, real: Tensor) -> float:
    """How often an image's nearest neighbour is in its own set: 0.5 if the sets are alike."""
    points = singe.concat([samples, real]).flatten(1)
    distances = (points**2).sum(1) - 2 * points @ points.T  # up to a constant in each row
    own = singe.arange(len(points))
    nearest = distances.at[own, own].set(math.inf).argmin(1)
    return ((nearest < len(samples)) == (own < len(samples))).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="?", help="an IDX file (default: the bundled digits)")
    parser.add_argument("--steps", type=int, default=6000, help="updates of the generator")
    parser.add_argument("--out", type=Path, default="wgan.png", help="the picture of samples")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be above 0")
    if args.out.suffix.lower() != ".png" or not args.out.parent.is_dir():
        parser.error(f"--out must be a .png file in a folder that exists, got {args.out}")
    pixels = data.read_idx(args.images) if args.images else np.vstack([x for x, _ in data.Digits()])
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or len(pixels) < MIN_IMAGES:
        parser.error(
            f"{args.images} holds {pixels.dtype} of shape {pixels.shape}, "
            f"not {MIN_IMAGES} or more uint8 images as [count, height, width]"
        )

    singe.seed(0)
    images = singe.tensor(pixels[:, None])[singe.random.permutation(len(pixels))] / 255
    count = min(len(images) // 5, MAX_HELD_OUT)
    held_out, training = images[:count], images[count:]
    generator = fit(training, args.steps)

    sheet = (draw(generator, 64) * 255).round().astype(singe.uint8).numpy()
    Image.fromarray(np.block([list(row) for row in np.split(sheet[:, 0], 4)])).save(args.out)
    print(f"Saved {args.out}.")
    print(f"Told from {count} held-out images by the nearest neighbour (50% is ideal)")
    for name, samples in {
        "WGAN-GP": draw(generator, count),
        "Gaussian": gaussian_samples(training, count),
        "training images": training[:count],
    }.items():
        print(f"  {name + ':':17}{neighbour_accuracy(samples, held_out):.1%}")


if __name__ == "__main__":
    try:
        main()
    except singe.SingeError as error:
        raise SystemExit(f"error: {error}") from None
