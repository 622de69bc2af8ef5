"""SSP as the paper states it: two whole forward passes of the stock model for each step.

The tests hold the fast step equal to this one, and the benchmark times it beside it.
"""

import torch
from torch.nn.utils.rnn import pad_sequence

from halu.detectors.ssp import EVALUATION_PROMPT
from halu.training.prefix_cache import requests_of


def literal_losses(detector, learner, engine, rows):
    """Return each row's SSP loss, from a clean and a noisy forward pass over the whole text."""
    model = engine.model
    evaluation = model.tokenize(EVALUATION_PROMPT, after=".")
    prompts, clean, noisy, shifts, spans = [], [], [], [], []
    for request, sentence in zip(requests_of(rows), rows["noise"], strict=True):
        prompt, noise = engine.encode(request), model.tokenize(sentence, after=".")
        start = len(prompt.ids) + len(request.token_ids)
        text = model.tokenize(engine.prompting.text(request.question, request.context))
        words = torch.tensor([*text, *request.token_ids, *evaluation], device=model.device)
        prompts.append(prompt)
        clean.append([*request.token_ids, *evaluation])
        noisy.append([*request.token_ids, *noise, *evaluation])
        shifts.append(detector.mu * learner.perturbation(model.embeddings(words).float().mean(0)))
        spans.append((start, start + len(noise)))

    def add_noise(_module, _args, embeds_BLD):
        shift_BLD = torch.zeros(embeds_BLD.shape, device=embeds_BLD.device)
        for row, (start, stop) in enumerate(spans):
            shift_BLD[row, start:stop] = shifts[row]
        return (embeds_BLD + shift_BLD).to(embeds_BLD.dtype)

    with torch.no_grad():
        clean_BD = _last_states(model, prompts, clean, detector.layer)
    with model.embeddings.register_forward_hook(add_noise):
        moved_BD = _last_states(model, prompts, noisy, detector.layer)
    cosine_B = torch.cosine_similarity(learner.encode(clean_BD), learner.encode(moved_BD))
    hallucinated_B = torch.tensor(rows.labels, device=model.device).bool()
    return torch.where(hallucinated_B, detector.tau_h - cosine_B, cosine_B - detector.tau_t).clamp(min=0)


def _last_states(model, prompts, tails, layer):
    """Return the last token's state at this layer, from one padded stock pass over each prompt and its tail."""
    # PaliGemma marks the text after its prompt with a 1; Qwen marks all text with a 0.
    marks = {"token_type_ids": int(model.module.config.model_type == "paligemma"), "mm_token_type_ids": 0}
    inputs = {}
    for key in prompts[0].inputs:
        parts = [prompt.inputs[key] for prompt in prompts]
        if key.endswith("_ids"):
            added = [tail if key == "input_ids" else [marks[key]] * len(tail) for tail in tails]
            rows = [torch.cat([part[0], torch.tensor(more)]) for part, more in zip(parts, added, strict=True)]
            inputs[key] = pad_sequence(rows, batch_first=True).to(model.device)
        else:
            joined = torch.cat(parts).to(model.device)
            inputs[key] = joined.to(model.dtype) if joined.is_floating_point() else joined
    lengths = [len(prompt.ids) + len(tail) for prompt, tail in zip(prompts, tails, strict=True)]
    mask = pad_sequence([torch.ones(length, dtype=torch.long) for length in lengths], batch_first=True)
    states_BLD = model.module(
        **inputs,
        attention_mask=mask.to(model.device),
        output_hidden_states=True,
        use_cache=False,
        logits_to_keep=1,
    ).hidden_states[layer]
    return states_BLD[range(len(lengths)), [length - 1 for length in lengths]]
