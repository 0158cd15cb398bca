"""Unedited Hugging Face code, which picks the device by itself, beside the same code held to the CPU."""

import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.harness import Case, compare, selected

DOWNLOADS = True

_CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
_STEPS = 4


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    compare("Hugging Face, float32", _cases(), seconds=1.0)


def _cases() -> Iterator[Case]:
    picture = Image.effect_mandelbrot((320, 240), (-2, -1.2, 1, 1.2), 60).convert("RGB")
    seconds = np.arange(3 * 16000) / 16000
    sound = np.sin(2 * np.pi * (200 + 150 * seconds) * seconds).astype(np.float32)
    greedy = {"max_new_tokens": 16, "do_sample": False}
    for name, task, model, given, settings in (
        ("generate, SmolLM2", "text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", _CHAT, greedy),
        ("pipeline, ResNet-50", "image-classification", "microsoft/resnet-50", picture, {}),
        ("pipeline, BERT", "fill-mask", "google-bert/bert-base-uncased", "Paris is the [MASK] of France.", {}),
        (
            "pipeline, Whisper",
            "automatic-speech-recognition",
            "openai/whisper-tiny",
            sound,
            {"generate_kwargs": greedy},
        ),
    ):
        if selected(name):
            ours = transformers.pipeline(task, model, dtype=torch.float32)
            peer = transformers.pipeline(task, model, dtype=torch.float32, device="cpu")
            assert ours.model.device.type == "npu", ours.model.device
            yield Case(
                name, {"foothill": partial(_ask, ours, given, settings), "CPU": partial(_ask, peer, given, settings)}
            )
    if selected("Trainer"):
        yield Case("Trainer, 4 steps", {"foothill": _train, "CPU": partial(_train, use_cpu=True)}, tolerance=1e-3)
    if selected("mixed precision"):
        _check_mixed_precision_and_resume()


def _ask(pipeline: Any, given: Any, settings: dict[str, Any]) -> Any:
    """The answer, with scores as tensors so that they are compared within a tolerance."""
    return torch.utils._pytree.tree_map_only(float, torch.tensor, pipeline(given, **settings))


def _train(folder: str | None = None, resume: str | None = None, dropout: float = 0.0, **settings: Any) -> torch.Tensor:
    """Fine-tune a small BERT, and return the loss of each step."""
    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout
    )
    texts = torch.randint(1000, 20000, (8 * _STEPS, 64))
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            folder or scratch,
            max_steps=_STEPS,
            logging_steps=1,
            save_steps=_STEPS // 2,
            save_strategy="steps" if folder else "no",
            disable_tqdm=True,
            **settings,
        )
        data = [{"input_ids": text, "labels": text[0] % 2} for text in texts]
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume_from_checkpoint=resume)
    assert model.device.type == ("cpu" if settings.get("use_cpu") else "npu"), model.device
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def _check_mixed_precision_and_resume() -> None:
    expected = _train(use_cpu=True)
    for precision in ({"bf16": True}, {"fp16": True}):
        torch.testing.assert_close(_train(**precision), expected, rtol=1e-2, atol=0)
        with tempfile.TemporaryDirectory() as folder:
            whole = _train(folder, dropout=0.1, **precision)
            resumed = _train(resume=f"{folder}/checkpoint-{_STEPS // 2}", dropout=0.1, **precision)
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
        print(
            f"Trainer with {next(iter(precision))}: the losses match the CPU's, and a resumed run repeats them exactly"
        )
