"""`objects` says which object is the hallucination, from stored states alone.

Labels by CHAIR say of every photo which categories it holds, which is far more to learn from than one bit a
caption. So the image's states first predict each category's presence. A logistic stack then gives each
candidate a risk: after generation the categories that were mentioned, before it all that the model tends to
mention. An output's risk is that of at least one candidate being invented.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import expit, logit

from halu.detectors.base import CrossValidated, DetectorContext, add_prefix, select_prefix
from halu.detectors.estimators.ridge import fit_ridge, predict_ridge
from halu.detectors.estimators.stack import fit_stack, predict_stack
from halu.detectors.mentions import mention_tokens
from halu.features.columns import has_tap
from halu.labels.vocabulary import Mention
from halu.store.rows import Rows
from halu.tasks.span import Span

# A category's own rate of being invented counts for as much as the overall rate once it has this many cases.
PRIOR_CASES = 4
PENALTY = 3.0
LEAST_RISK = 1e-4
# Before generation, a result names this many of the riskiest categories.
NAMED_BEFORE = 5


@dataclass
class Candidates:
    """A candidate is a pair of a row and a category that may be invented in it. There are U of them.

    After generation, each also has its mentions, the signals at its first mention, and its mentions' mean state.
    """

    row_U: np.ndarray
    category_U: np.ndarray
    mentions: list[list[Mention]] = field(default_factory=list)
    signals_UF: Any = None
    states_UD: np.ndarray | None = None


class Objects(CrossValidated):
    """This detector gives each candidate object a risk, and each output the risk that any of them is invented."""

    name = "objects"
    sides = ("before", "after")

    @classmethod
    def unsupported_reason(cls, setup: DetectorContext) -> str | None:
        return None if setup.labelled_spans == "object" else "it learns from captions that are labelled by CHAIR"

    def needs(self) -> list[str]:
        lens = [f"lens_words_{self._last_layer}", f"lens_logprobs_{self._last_layer}"] * self._has_lens
        grounding = [f"grounding_{self._last_layer}"] * self._has_lens
        output = ["text", "token_ends", "logprobs", "entropy", self._token_states_column, *grounding]
        return self._image_columns + lens + (output if self.setup.when == "after" else [])

    def fit_all(self, rows: Rows) -> np.ndarray:
        groups = np.array(rows["group"])
        present_NC = self._multi_hot(rows["present"])
        mentions = rows["mentions"]
        mentioned_NC = self._multi_hot([[m["category"] for m in row] for row in mentions])
        sure_NC = self._multi_hot([[m["category"] for m in row if m["hallucinated"] is not None] for row in mentions])
        invented_NC, known_NC = sure_NC * (1 - present_NC), 1 - mentioned_NC + sure_NC
        targets_NK = np.hstack([present_NC, mentioned_NC, invented_NC] if self.setup.when == "before" else [present_NC])
        image, seen_NK = fit_ridge(rows.matrix(*self._image_columns), targets_NK, rows["group"], radial=True)
        cases_NC = known_NC * mentioned_NC if self.setup.when == "after" else known_NC
        self.weights = add_prefix("image", image) | {"invented": invented_NC.sum(0), "cases": cases_NC.sum(0)}
        self.weights |= {"presence": present_NC.mean(0), "candidates": mentioned_NC.max(0)}

        found = self._candidates(rows)
        # A candidate that the object detector was unsure of is scored, but nothing is learned from it.
        known_U = known_NC[found.row_U, found.category_U] > 0
        if not known_U.any():
            return _log_odds_of_any(found, np.zeros(len(known_U)), len(rows))
        invented_U, known_groups = invented_NC[found.row_U, found.category_U], list(groups[found.row_U[known_U]])
        own_U = None
        if found.states_UD is not None:
            states, own_V1 = fit_ridge(found.states_UD[known_U], invented_U[known_U, None], known_groups, radial=True)
            self.weights |= add_prefix("mention", states)
            own_U = _fill_in_unsure(
                known_U, own_V1[:, 0], found.states_UD, lambda rest: predict_ridge(states, rest)[:, 0]
            )
        features_UF = self._features(rows, found, seen_NK, own_U, (invented_U, cases_NC[found.row_U, found.category_U]))
        stack, held_V = fit_stack(features_UF[known_U], invented_U[known_U], known_groups, PENALTY)
        self.weights |= add_prefix("stack", stack)
        return _log_odds_of_any(
            found, _fill_in_unsure(known_U, held_V, features_UF, lambda rest: predict_stack(stack, rest)), len(rows)
        )

    def score(self, rows: Rows) -> np.ndarray:
        return _log_odds_of_any(*self._log_odds(rows), len(rows))

    def spans(self, rows: Rows) -> list[list[Span]]:
        found, log_odds_U = self._log_odds(rows)
        spans: list[list[Span]] = [[] for _ in rows.ids]
        for at, (row, risk) in enumerate(zip(found.row_U, expit(log_odds_U).tolist(), strict=True)):
            if self.setup.when == "after":
                spans[row] += [Span(*mention, risk=risk) for mention in found.mentions[at]]
            else:
                spans[row].append(Span(self.setup.vocabulary.categories[found.category_U[at]], risk=risk))
        if self.setup.when == "after":
            return [sorted(row, key=lambda span: span.start or 0) for row in spans]
        return [sorted(row, key=lambda span: -(span.risk or 0))[:NAMED_BEFORE] for row in spans]

    def _log_odds(self, rows: Rows) -> tuple[Candidates, np.ndarray]:
        """Return these rows' candidates, and each one's log odds of being invented."""
        found = self._candidates(rows)
        if not len(found.row_U) or not select_prefix("stack", self.weights):
            return found, np.zeros(len(found.row_U))
        seen_NK = predict_ridge(select_prefix("image", self.weights), rows.matrix(*self._image_columns))
        own_U = (
            None
            if found.states_UD is None
            else predict_ridge(select_prefix("mention", self.weights), found.states_UD)[:, 0]
        )
        return found, predict_stack(select_prefix("stack", self.weights), self._features(rows, found, seen_NK, own_U))

    def _features(
        self, rows: Rows, found: Candidates, seen_NK: np.ndarray, own_U: np.ndarray | None, counted: Any = (0, 0)
    ) -> np.ndarray:
        """Return the logistic stack's inputs for each candidate.

        `seen_NK` holds the image ridge's predictions for each category, and `own_U` those of the ridge on the mentions'
        states. `counted` is what each training candidate added to its category's counts of inventions and cases, which
        its own rate must leave out.
        """
        invented_C, cases_C = self.weights["invented"], self.weights["cases"]
        overall = (invented_C.sum() + 1) / (cases_C.sum() + 2)
        own, case = counted
        category_U = found.category_U
        rate_U = (invented_C[category_U] - own + PRIOR_CASES * overall) / (cases_C[category_U] - case + PRIOR_CASES)
        present_U, *others = seen_NK.reshape(len(rows), -1, len(cases_C))[found.row_U, :, category_U].T
        features = [
            logit(rate_U),
            present_U,
            _smoothed_log(present_U),
            np.log(self.weights["presence"][category_U] + 0.01),
        ]
        if others:
            mentioned_U, predicted_U = others
            features += [mentioned_U, _smoothed_log(mentioned_U), _smoothed_log(1 - present_U), predicted_U]
        if self._has_lens:
            features.append(self._lens_evidence(rows)[found.row_U, category_U])
        return np.column_stack(features if own_U is None else [*features, own_U, found.signals_UF])

    def _candidates(self, rows: Rows) -> Candidates:
        """Return the categories that each row mentions or, before generation, all that training captions mentioned."""
        if self.setup.when == "before":
            row_U, category_U = np.nonzero(np.tile(self.weights["candidates"], (len(rows), 1)))
            return Candidates(row_U, category_U)
        vocabulary, ends = self.setup.vocabulary, rows["token_ends"]
        by_row: list[dict[str, list[Mention]]] = [{} for _ in rows.ids]
        for row, text in enumerate(rows["text"]):
            for mention in vocabulary.mentions(text):
                by_row[row].setdefault(mention.category, []).append(mention)
        pairs = [(row, mentions) for row, found in enumerate(by_row) for mentions in found.values()]

        def mean_states(row: int, states_TD: np.ndarray) -> list[np.ndarray]:
            return [states_TD[[mention_tokens(m, ends[row])[-1] for m in ms]].mean(0) for ms in by_row[row].values()]

        per_token = [
            rows[column] for column in ("logprobs", "entropy", *[f"grounding_{self._last_layer}"] * self._has_lens)
        ]
        signals = []
        for row, mentions in pairs:
            # Whether an object gets invented is settled at its first mention.
            at = mention_tokens(mentions[0], ends[row])[0]
            place = [
                at / self.setup.prompting.max_new_tokens,
                np.log(len(mentions)),
                np.log(len(by_row[row])),
            ]
            signals.append(np.hstack([*place, *(values[row][at] for values in per_token)]))
        return Candidates(
            np.array([row for row, _ in pairs], dtype=int),
            np.array([vocabulary.categories.index(mentions[0].category) for _, mentions in pairs], dtype=int),
            [mentions for _, mentions in pairs],
            np.array(signals),
            np.array([states for found in rows.reduce(self._token_states_column, mean_states) for states in found]),
        )

    def _lens_evidence(self, rows: Rows) -> np.ndarray:
        """Return each row's best logit-lens log-probability for each category, over image tokens and its words."""
        vocabulary, logprobs = self.setup.vocabulary, rows[f"lens_logprobs_{self._last_layer}"]
        index = {word: at for at, category in enumerate(vocabulary.categories) for word in vocabulary.words(category)}

        def evidence(row: int, words: list[str]) -> np.ndarray:
            # A word that was not kept is no likelier than the last that was.
            best_C = np.full(len(vocabulary.categories), logprobs[row].min(initial=0))
            hits = [at for at, word in enumerate(words) if word in index]
            np.maximum.at(best_C, np.array([index[words[at]] for at in hits], dtype=int), logprobs[row][hits])
            return best_C

        return np.array(rows.reduce(f"lens_words_{self._last_layer}", evidence))

    def _multi_hot(self, names: list[list[str]]) -> np.ndarray:
        """Return a matrix of rows by categories, with 1 where the row's list names the category."""
        return np.array([[category in row for category in self.setup.vocabulary.categories] for row in names], float)

    @property
    def _has_lens(self) -> bool:
        """Whether the model has image tokens in its decoder, on which the logit lens can be read."""
        return has_tap(self.setup.model_info, "grounding")

    @property
    def _last_layer(self) -> int:
        return self.setup.model_info.n_layers

    @property
    def _token_states_column(self) -> str:
        return f"output_tokens_{self.setup.model_info.upper}"

    @property
    def _image_columns(self) -> list[str]:
        """The taps that predict presence: the vision encoder's, and the image's at the outer collected layers."""
        ends = sorted({self.setup.layers[0], self.setup.layers[-1]})
        return ["vision", *(f"image_mean_{layer}" for layer in ends if self._has_lens)]


def _fill_in_unsure(
    known_U: np.ndarray, held_V: np.ndarray, inputs_UF: np.ndarray, predict: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Join the out-of-fold predictions of the V known candidates with ordinary predictions for the others."""
    merged_U = np.empty(len(known_U), held_V.dtype)
    merged_U[known_U] = held_V
    if not known_U.all():
        merged_U[~known_U] = predict(inputs_UF[~known_U])
    return merged_U


def _smoothed_log(probability_U: np.ndarray) -> np.ndarray:
    """Return the log of a ridge's estimate of a probability, kept finite where the estimate is 0 or below."""
    return np.log(np.clip(probability_U, 0, 1) + 0.03)


def _log_odds_of_any(found: Candidates, log_odds_U: np.ndarray, rows: int) -> np.ndarray:
    """Return each row's log odds that at least one of its candidates is invented, taking them as independent."""
    hazard_N = np.bincount(found.row_U, np.logaddexp(0, log_odds_U), rows) + LEAST_RISK
    return hazard_N + np.log(-np.expm1(-hazard_N))
