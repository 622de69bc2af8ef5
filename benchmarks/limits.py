"""This module bounds the speed of collection by a device's memory bandwidth and arithmetic."""

import torch

from benchmarks.timing import timed

REPEATS = 10


def device_rates(device, dtype, side):
    """Return a device's bytes a second in a copy, and its operations a second in a square matrix product."""
    square, block = (torch.randn(rows, side, device=device, dtype=dtype) for rows in (side, 8 * side))

    def seconds(work):
        return min(timed(work)[0] for _ in range(REPEATS))

    return 2 * block.nbytes / seconds(block.clone), 2 * side**3 / seconds(lambda: square @ square)


def most_tokens_per_second(model, prompts, outputs, bandwidth, arithmetic):
    """Return two upper bounds on output tokens a second: one from bandwidth, and one from arithmetic.

    `prompts` and `outputs` give each row's lengths in tokens. At best all rows are one batch, so that each step reads
    the weights once, and each running row's KV cache. Neither bound counts the vision encoder.
    """
    config, head = model.text_config, model.family.head(model.module).weight
    weights = sum(weight.numel() for weight in model.layers.parameters())
    cached = 2 * model.n_layers * config.num_key_value_heads * config.hidden_size // config.num_attention_heads
    seen = sum(output * prompt + output * (output + 1) // 2 for prompt, output in zip(prompts, outputs, strict=True))
    read = (max(outputs) * (weights + head.numel()) + seen * cached) * head.element_size()
    operations = 2 * (weights * (sum(prompts) + sum(outputs)) + head.numel() * sum(outputs))
    return sum(outputs) * bandwidth / read, sum(outputs) * arithmetic / operations
