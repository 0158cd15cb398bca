"""Sample from a diffusion transformer with MindIE-SD's compilation, cache and int8 weights, and compare them.

Each variant denoises the same latents. Its error is the relative distance of its predictions, over all steps, from
those of float32 torch on the CPU. The model is DiT-S/2 with random weights, unless --model names one.
"""

import argparse
import copy
import json
import tempfile
import time
from pathlib import Path

import torch
from diffusers import DDIMScheduler, DiTTransformer2DModel
from mindiesd import CacheAgent, CacheConfig, quantize
from mindiesd.compilation import MindieSDBackend
from safetensors.torch import save_file
from torch import nn


def with_compilation(model, steps):
    # The blocks are alike, so they share one compiled graph, and a cache can still skip them.
    backend = MindieSDBackend()
    for block in model.transformer_blocks:
        block.forward = torch.compile(block.forward, backend=backend)


def with_cache(model, steps):
    """After the first fifth of the steps, every second step reuses the work of all blocks but the outer two."""
    blocks = model.transformer_blocks
    config = CacheConfig(
        "dit_block_cache",
        blocks_count=len(blocks),
        steps_count=steps,
        step_start=steps // 5,
        step_interval=2,
        block_start=1,
        block_end=len(blocks) - 1,
    )
    agent = CacheAgent(config)

    def cached(forward):
        # DiT has no text, and the agent would pass encoder_hidden_states where these blocks expect a mask.
        return lambda x, encoder_hidden_states, **kwargs: agent.apply(forward, hidden_states=x, **kwargs)

    for block in blocks:
        block.forward = cached(block.forward)


def with_int8(model, steps):
    """Export the attention and feed-forward weights in msmodelslim's format, and load them."""
    description, tensors = {"model_quant_type": "W8A8_DYNAMIC"}, {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and (".attn1." in name or ".ff." in name):
            weight = layer.weight.detach().cpu().float()
            scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-8) / 127
            description[f"{name}.weight"] = "W8A8_DYNAMIC"
            tensors[f"{name}.weight"] = (weight / scale).round().to(torch.int8)
            tensors[f"{name}.weight_scale"] = scale
            if layer.bias is not None:
                tensors[f"{name}.bias"] = layer.bias.detach().cpu().float()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "quant_model_description_w8a8_dynamic.json")
        path.write_text(json.dumps(description))
        save_file(tensors, path.with_name("quant_model_weight_w8a8_dynamic.safetensors"))
        quantize(model, str(path))


VARIANTS = {
    "eager": [],
    "compiled": [with_compilation],
    "cache": [with_cache],
    "int8": [with_int8],
    "all three": [with_int8, with_compilation, with_cache],
}


@torch.no_grad()
def sample(model, noise, steps):
    """The noise predicted in each step, and the seconds that they took."""
    scheduler = DDIMScheduler(clip_sample=False)
    scheduler.set_timesteps(steps)
    parameter = next(model.parameters())
    label = torch.tensor([207], device=parameter.device)
    latents, predictions = noise, []
    start = time.perf_counter()
    for timestep in scheduler.timesteps:
        output = model(latents.to(parameter), timestep[None].to(parameter.device), label).sample
        predictions.append(output[:, : noise.shape[1]].cpu().float())
        latents = scheduler.step(predictions[-1], timestep, latents).prev_sample
    return torch.stack(predictions), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a diffusers DiT pipeline, such as facebook/DiT-XL-2-256, or its folder")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    steps = arguments.steps

    torch.manual_seed(0)
    if arguments.model:
        model = DiTTransformer2DModel.from_pretrained(arguments.model, subfolder="transformer").eval()
    else:
        model = DiTTransformer2DModel(num_attention_heads=6, attention_head_dim=64, num_layers=12).eval()
    noise = torch.randn(1, model.config.in_channels, model.config.sample_size, model.config.sample_size)
    expected, _ = sample(model, noise, steps)
    model = nn.Module.to(model, torch.bfloat16)

    def report(name, variant):
        _, first = sample(variant, noise, steps)
        predictions, seconds = sample(variant, noise, steps)
        error = (predictions - expected).norm() / expected.norm()
        print(f"{name:<16}{first:>9.2f} s{seconds / steps * 1e3:>9.1f} ms{error:>9.2%}", flush=True)

    print(f"{steps} steps in bfloat16. The times are those of this machine's processor, not of an Ascend card.")
    print(f"{'':<16}{'first run':>11}{'a step':>12}{'error':>9}")
    report("torch, CPU", model)
    for name, changes in VARIANTS.items():
        variant = copy.deepcopy(model).to("npu")
        for change in changes:
            change(variant, steps)
        report(f"npu, {name}", variant)


if __name__ == "__main__":
    main()
