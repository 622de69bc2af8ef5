"""This benchmark times halu beside lm-polygraph, with the same model, prompts, estimators and NLI model.

halu is timed as a whole command. lm-polygraph is timed on one batch with its models already loaded, and scaled.
"""

import tempfile
from types import SimpleNamespace

import transformers
from lm_polygraph import Dataset, UEManager, WhiteboxModel, estimators
from lm_polygraph.defaults.register_default_stat_calculators import register_default_stat_calculators
from lm_polygraph.utils.generation_parameters import GenerationParameters

from benchmarks.processes import watch
from benchmarks.timing import timed
from halu.datasets.sources import DataConfig, read_examples
from halu.detectors.baselines.nli import NliDetector
from halu.inference.samples import TEMPERATURE
from halu.store.files import locate
from halu.tasks import QA

MODEL, REPLY_START, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", "The answer is", 12
WORK = {
    "collect": (
        (100, 1000),
        ((32, 16), (64, 16), (128, 16)),
        {"perplexity": estimators.Perplexity, "entropy": estimators.MeanTokenEntropy},
    ),
    "run": (
        (100, 300),
        ((16, 16), (16, 64), (32, 16)),
        {
            "lexical_similarity": estimators.LexicalSimilarity,
            "eigenscore": estimators.EigenScore,
            "semantic_entropy": estimators.SemanticEntropy,
        },
    ),
}
"""By halu's command: its numbers of questions, lm-polygraph's batches of questions and NLI pairs, the estimators."""


class Polygraph:
    """This class holds lm-polygraph's loaded model and NLI model."""

    def __init__(self):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        module = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
        decoding = GenerationParameters(temperature=TEMPERATURE, top_k=0)
        self.model = WhiteboxModel(module, self.tokenizer, MODEL, generation_parameters=decoding)
        # Its own loader takes first-generation DeBERTa only.
        nli = transformers.AutoModelForSequenceClassification.from_pretrained(NliDetector.nli_model)
        nli.config.label2id = {label.upper(): at for label, at in nli.config.label2id.items()}
        words = transformers.AutoTokenizer.from_pretrained(NliDetector.nli_model)
        self.nli = SimpleNamespace(deberta=nli, deberta_tokenizer=words, batch_size=16, device="cpu")

    def prompt(self, question):
        """Return the text that halu would give the model for this question."""
        chat = [{"role": "user", "content": QA.prompt.format(question=question)}]
        return self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) + REPLY_START

    def estimate(self, questions, kinds):
        """Answer these questions as one batch, and run these estimator classes on the answers."""
        UEManager(
            Dataset([self.prompt(question) for question in questions], [""] * len(questions), len(questions)),
            self.model,
            [kind() for kind in kinds],
            available_stat_calculators=register_default_stat_calculators("Whitebox", output_attentions=False),
            builder_env_stat_calc=SimpleNamespace(model=self.model, nli_model=self.nli),
            generation_metrics=[],
            ue_metrics=[],
            processors=[],
            ignore_exceptions=False,
            verbose=False,
            max_new_tokens=TOKENS,
        )()


def main(options):
    """Print each tool's seconds per question, without sampling and with it."""
    questions = [e.question for e in read_examples(DataConfig(options.questions), QA, locate("."))]
    polygraph = Polygraph()
    for command, (counts, batches, kinds) in WORK.items():
        times = []
        polygraph.estimate(questions[:1], kinds.values())
        for size, pairs in batches:
            polygraph.nli.batch_size = pairs
            times.append(timed(polygraph.estimate, questions[:size], kinds.values())[0] / size)
            print(f"lm-polygraph, batches of {size} and {pairs}: {times[-1]:.3f} s each", flush=True)
        for count in [options.rows] if options.rows else counts:
            changes = [f"model={MODEL}", f"data.path={options.questions}", f"data.limit={count}"]
            changes += [f"detectors={','.join(kinds)}", "split.validation=0.5"]
            with tempfile.TemporaryDirectory() as store:
                seconds, *_ = watch("halu", command, "triviaqa", "--store", store, *changes)
            ours = seconds / count
            print(
                f"halu {command}, {count}: {seconds:.0f} s, {ours:.3f} s each, {min(times) / ours:.1f} times",
                flush=True,
            )
