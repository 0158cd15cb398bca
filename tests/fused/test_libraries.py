"""transformers and diffusers, unedited, on their code paths for the card."""

import copy

import pytest
import torch
import torch_npu  # noqa: F401


def test_transformers_flash_attention_2(kernels_run):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, initializer_range=0.2, **sizes)
    reference = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).half().float()
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="flash_attention_2", dtype=torch.half
    )
    model.load_state_dict(reference.state_dict())
    model.to("npu")
    tokens = torch.randint(50, (2, 9))
    for mask in (torch.ones(2, 9), torch.arange(9) >= torch.tensor([[0], [4]])):  # the second is packed as TND
        with torch.no_grad():
            got = model(tokens.to("npu"), attention_mask=mask.long().to("npu")).logits.cpu().float()
            want = reference(tokens, attention_mask=mask.long()).logits
        torch.testing.assert_close(got[mask.bool()], want[mask.bool()], rtol=2e-2, atol=2e-2)
    assert "npu::npu_fusion_attention" in kernels_run


def test_diffusers_npu_attention_backend(kernels_run):
    dispatch = pytest.importorskip("diffusers.models.attention_dispatch")
    inputs = torch.randn(3, 2, 9, 4, 16).half()
    mask = torch.arange(9) < torch.tensor([9, 5]).view(2, 1, 1, 1)
    want = dispatch.dispatch_attention_fn(*inputs.float(), attn_mask=mask)
    got = dispatch.dispatch_attention_fn(*inputs.to("npu"), attn_mask=mask.to("npu"), backend="_native_npu")
    torch.testing.assert_close(got.cpu().float(), want, rtol=3e-3, atol=3e-3)
    assert "npu::npu_fusion_attention" in kernels_run
