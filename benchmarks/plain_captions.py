"""This benchmark captions photos and reads their hidden states in three ways, with transformers alone.

`python -m benchmarks.plain_captions WAY KERNEL PHOTO...` prints the seconds of the work, and of warming up.
"""

import sys

import torch
import transformers
from PIL import Image

from benchmarks.timing import timed
from halu.tasks import CAPTION

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT, TOKENS = CAPTION.prompt, CAPTION.max_new_tokens


class TransformersCaptioner:
    """This class holds the model with the attention implementation `kernel`, and has a method for each way."""

    def __init__(self, kernel):
        self.processor = transformers.AutoProcessor.from_pretrained(
            MODEL, do_image_splitting=False, padding_side="left"
        )
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            MODEL, dtype=torch.float32, attn_implementation=kernel
        ).requires_grad_(False)
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
        self.text = self.processor.apply_chat_template(chat, add_generation_prompt=True)

    def inputs(self, files):
        """Return the processor's batch for these photo files."""
        images = [[Image.open(file).convert("RGB")] for file in files]
        return self.processor(text=[self.text] * len(files), images=images, return_tensors="pt", padding=True)

    def generate(self, inputs, tokens=TOKENS, **options):
        """Decode greedily from the processor's batch."""
        return self.model.generate(**inputs, max_new_tokens=tokens, do_sample=False, **options)

    def papers_procedure(self, files):
        """Take one photo at a time, with separate passes for the caption, the vision tap and the decoder taps."""
        for file in files:
            inputs = self.inputs([file])
            self.generate(inputs)
            self.model.model.vision_model(inputs["pixel_values"][0])
            self.model(**inputs, output_hidden_states=True, logits_to_keep=1)

    def generate_then_forward(self, files):
        """Caption the photos as one batch, and read the hidden states in a second pass."""
        inputs = self.inputs(files)
        ids = self.generate(inputs)
        whole = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        self.model(**{**inputs, **whole}, output_hidden_states=True, logits_to_keep=1)

    def generate_with_states(self, files):
        """Caption the photos as one batch, and have `generate` return the hidden states."""
        self.generate(self.inputs(files), output_hidden_states=True, return_dict_in_generate=True)


if __name__ == "__main__":
    way, kernel, *files = sys.argv[1:]
    captioner = TransformersCaptioner(kernel)
    warming, _ = timed(lambda: captioner.generate(captioner.inputs(files[:1]), tokens=2))
    print(timed(getattr(captioner, way), files)[0], warming)
