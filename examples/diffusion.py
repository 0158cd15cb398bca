"""Draws pictures with a diffusion model, written as for an Ascend card. Needs diffusers, pillow and tqdm."""

import argparse
from pathlib import Path

import torch
import torch_npu  # noqa: F401
from diffusers import DDIMScheduler, UNet2DModel
from mindiesd.compilation import MindieSDBackend
from PIL import Image
from tqdm import tqdm

MODEL = "google/ddpm-cifar10-32"
ZOOM = 4


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


@torch.no_grad()
def sample(count: int, steps: int, seed: int, dtype: torch.dtype) -> torch.Tensor:
    unet = UNet2DModel.from_pretrained(MODEL).to("npu", dtype)
    denoise = torch.compile(unet, backend=MindieSDBackend())
    scheduler = DDIMScheduler.from_pretrained(MODEL)
    scheduler.set_timesteps(steps)
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(count, 3, 32, 32, generator=generator).npu()
    for timestep in tqdm(scheduler.timesteps, desc="denoising"):
        noise = denoise(images.to(dtype), timestep.npu()).sample.float()
        images = scheduler.step(noise, timestep, images, eta=1.0, generator=generator).prev_sample
    return images.cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("diffusion.png"))
    parser.add_argument("--images", type=positive, default=6)
    parser.add_argument("--steps", type=positive, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    options = parser.parse_args()
    if not options.out.parent.is_dir():
        parser.error(f"the folder {options.out.parent} does not exist")

    images = sample(options.images, options.steps, options.seed, getattr(torch, options.dtype))
    row = torch.cat(images.permute(0, 2, 3, 1).unbind(), dim=1)
    picture = Image.fromarray(((row + 1) * 127.5).round().clamp(0, 255).byte().numpy())
    picture.resize((picture.width * ZOOM, picture.height * ZOOM)).save(options.out, "PNG")
    print(f"wrote {options.out}")


if __name__ == "__main__":
    main()
