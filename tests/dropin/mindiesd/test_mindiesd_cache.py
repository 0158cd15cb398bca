"""CacheAgent against a step-by-step account of which blocks run."""

import random

import pytest
import torch
from mindiesd import CacheAgent, CacheConfig
from mindiesd.utils import ConfigError, ModelExecError, ParametersInvalid


def random_config(method, seed):
    rng = random.Random(seed)
    blocks, steps = rng.randint(1, 5), rng.randint(1, 9)
    step_start, block_start = rng.randint(0, 3), rng.randint(0, blocks - 1)
    step_end = rng.choice([10000, step_start + rng.randint(0, 6)])
    block_end = rng.choice([10000, rng.randint(block_start + 1, blocks)])
    return CacheConfig(method, blocks, steps, step_start, rng.randint(1, 4), step_end, block_start, block_end)


def source_step(config, step):
    """The step whose work `step` uses."""
    if config.step_start < step <= config.step_end:
        return step - (step - config.step_start) % config.step_interval
    return step


@pytest.mark.parametrize("seed", range(40))
def test_attention_cache_returns_the_last_computed_step(seed):
    config = random_config("attention_cache", seed)
    agent = CacheAgent(config)
    for run in range(2):
        for step in range(config.steps_count):
            for block in range(config.blocks_count):
                assert agent.apply(lambda *call: call, run, step, block) == (run, source_step(config, step), block)


@pytest.mark.parametrize("seed", range(60))
def test_block_cache_adds_the_stored_difference(seed):
    config = random_config("dit_block_cache", seed)
    agent = CacheAgent(config)
    ran = []

    def block_function(image, text, /, amount):
        ran.append(amount)
        return image + amount, text - amount

    for run in range(2):
        for step in range(config.steps_count):
            image = text = expected = 7 * step
            ran.clear()
            skipped = 0
            for block in range(config.blocks_count):
                amount = (run + 1) * 10**block * (step + 1)
                image, text = agent.apply(
                    block_function, hidden_states=image, encoder_hidden_states=text, amount=amount
                )
                source = source_step(config, step) if config.block_start <= block < config.block_end else step
                expected += (run + 1) * 10**block * (source + 1)
                skipped += source != step
            assert (image, text) == (expected, 14 * step - expected)
            assert len(ran) == config.blocks_count - skipped


def test_changes_in_place_do_not_reach_the_cache():
    agent = CacheAgent(CacheConfig("dit_block_cache", 2, 2, step_interval=2))
    for start in (0.0, 10.0):
        x = torch.full([3], start)
        for _ in range(2):
            (x,) = agent.apply(lambda x: (x.add_(1),), hidden_states=x)
        assert x.tolist() == [start + 2] * 3

    agent = CacheAgent(CacheConfig("attention_cache", 1, 3, step_interval=3))
    assert [agent.apply(torch.ones, 1).mul_(2).item() for _ in range(3)] == [2, 2, 2]


def test_a_compiled_model_does_not_compile_again_for_each_step():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    agent = CacheAgent(CacheConfig("dit_block_cache", 3, 6, step_interval=2))
    blocks = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()) for _ in range(3)]

    def run_block(x, block):
        return x + block(x)

    def model(x):
        for block in blocks:
            x = agent.apply(run_block, hidden_states=x, block=block)
        return x

    inputs = torch.randn(6, 2, 4)
    with torch.no_grad():
        expected = [model(x) for x in inputs]
        compiled = torch.compile(model, backend=backend)
        torch.testing.assert_close([compiled(x) for x in inputs], expected)
    assert 1 <= len(graphs) <= 2


def test_with_caching_off_a_model_is_one_graph():
    agent = CacheAgent(CacheConfig("dit_block_cache", 1, 1))
    model = torch.compile(lambda x: agent.apply(torch.neg, hidden_states=x), backend="eager", fullgraph=True)
    assert model(torch.ones(1)).item() == -1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "tea"}, "'tea' is not supported"),
        ({"steps_count": 0}, "'steps_count' in config must > 0"),
        ({"step_interval": "2"}, "'step_interval' in config must be an integer"),
        ({"block_start": -1}, "'block_start' in config must >= 0"),
        ({"step_start": 3, "step_end": 2}, "'step_end' must >= 'step_start'"),
        ({"block_end": 5}, "'block_end' must <= 'blocks_count'"),
    ],
)
def test_bad_configs(changes, message):
    with pytest.raises(ConfigError, match=message):
        CacheAgent(CacheConfig(**{"method": "dit_block_cache", "blocks_count": 4, "steps_count": 4, **changes}))


@pytest.mark.parametrize(
    ("function", "streams", "error", "message"),
    [
        (lambda x: None, 1, ModelExecError, "is None"),
        (lambda x: (x, x, x), 1, ModelExecError, "must be 1 or 2"),
        (lambda x: (x, x), 1, ParametersInvalid, "'encoder_hidden_states' is required"),
        (lambda image, text: (text, image), 2, ModelExecError, r"hidden_states has shape \[4\]"),
        (lambda: 0, 0, ParametersInvalid, "Cannot find 'hidden_states'"),
    ],
)
def test_bad_blocks(function, streams, error, message):
    inputs = [("hidden_states", torch.ones(4)), ("encoder_hidden_states", torch.ones(1))]
    with pytest.raises(error, match=message):
        CacheAgent(CacheConfig("dit_block_cache", 2, 2, step_interval=2)).apply(function, **dict(inputs[:streams]))
