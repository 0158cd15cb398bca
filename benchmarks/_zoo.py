"""Models at their published sizes, with seeded random weights so that nothing is downloaded."""

from collections.abc import Callable
from typing import Any

import diffusers
import torch
import transformers

Workload = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]


class Step(torch.nn.Module):
    """A model as a function from tensors to one tensor."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, *inputs)


def _first_output(model: Any, *inputs: torch.Tensor) -> torch.Tensor:
    return model(*inputs, return_dict=False)[0]


def unet() -> Workload:
    """As google/ddpm-cifar10-32."""
    model = diffusers.UNet2DModel(
        sample_size=32,
        block_out_channels=(128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        downsample_padding=0,
    )
    return Step(model, _first_output), (torch.randn(1, 3, 32, 32), torch.tensor([500]))


def dit() -> Workload:
    model = diffusers.DiTTransformer2DModel(num_attention_heads=6, attention_head_dim=64, num_layers=12, out_channels=8)
    return Step(model, _first_output), (torch.randn(1, 4, 32, 32), torch.tensor([500]), torch.tensor([7]))


def vit() -> Workload:
    model = transformers.ViTModel(transformers.ViTConfig(), add_pooling_layer=False)
    return Step(model, _first_output), (torch.randn(1, 3, 224, 224),)


def bert() -> Workload:
    model = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
    return Step(model, _first_output), (torch.randint(30000, (1, 128)),)


def _smol_lm() -> torch.nn.Module:
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def prefill() -> Workload:
    def last_logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
        return model(tokens, use_cache=False, logits_to_keep=1).logits

    return Step(_smol_lm(), last_logits), (torch.randint(49152, (1, 128)),)


def decode() -> Workload:
    """One token after 128."""

    def next_logits(model: Any, token: torch.Tensor, past: torch.Tensor) -> torch.Tensor:
        cache = transformers.DynamicCache(config=model.config)
        for number, layer in enumerate(cache.layers):
            layer.lazy_initialization(past[number, 0], past[number, 1])
            layer.keys, layer.values = past[number, 0], past[number, 1]
        return model(token, past_key_values=cache).logits

    return Step(_smol_lm(), next_logits), (torch.randint(49152, (1, 1)), torch.randn(30, 2, 1, 3, 128, 64))


def training() -> Workload:
    """The loss of a BERT the size of MiniLM-L6, on 8 texts of 64 tokens."""

    def loss(model: Any, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return model(tokens, labels=labels).loss

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    return Step(model, loss), (torch.randint(30000, (8, 64)), torch.randint(2, (8,)))


def resnet() -> Workload:
    return Step(transformers.ResNetModel(transformers.ResNetConfig()), _first_output), (torch.randn(1, 3, 224, 224),)


def convnext() -> Workload:
    model = transformers.ConvNextModel(transformers.ConvNextConfig(layer_scale_init_value=0.1))
    return Step(model, _first_output), (torch.randn(1, 3, 224, 224),)


def whisper() -> Workload:
    return Step(transformers.WhisperModel(transformers.WhisperConfig()).encoder, _first_output), (
        torch.randn(1, 80, 3000),
    )


def mobilenet() -> Workload:
    model = transformers.MobileNetV2Model(transformers.MobileNetV2Config(), add_pooling_layer=False)
    for layer in model.modules():  # with the library's small weights, the activations would underflow
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return Step(model, _first_output), (torch.randn(1, 3, 224, 224),)


def swin() -> Workload:
    model = transformers.SwinModel(transformers.SwinConfig(), add_pooling_layer=False)
    return Step(model, _first_output), (torch.randn(1, 3, 224, 224),)


def wav2vec() -> Workload:
    """Three seconds of sound."""
    return Step(transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()), _first_output), (torch.randn(1, 48000),)


MODELS = {
    "DDPM UNet": unet,
    "DiT-S/2": dit,
    "ViT-B/16": vit,
    "BERT-base": bert,
    "SmolLM2-135M prefill": prefill,
    "SmolLM2-135M decode": decode,
    "BERT training step": training,
}
FURTHER_MODELS = {
    "ResNet-50": resnet,
    "ConvNeXt-T": convnext,
    "Whisper-tiny encoder": whisper,
    "MobileNetV2": mobilenet,
    "Swin-T": swin,
    "Wav2Vec2-base": wav2vec,
}
