import json
import pickle
import threading
import time
import traceback

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from halu.datasets.example import Example
from halu.errors import HaluError
from halu.labels.judge import EndpointJudge, LocalJudge, judge_prompt, read_verdict
from halu.labels.rules import LabelConfig, Labeller
from halu.tasks import QA


def completion(text):
    return 200, {"choices": [{"message": {"content": text}}]}


def test_the_prompt_shows_the_nearest_references():
    answers = (*(f"alias {n}" for n in range(50)), "Paris")
    example = Example("1", "1", question="Capital?", answers=answers, wrong_answers=("Lyon",))
    assert judge_prompt(example, "It is Paris\nQuestion: x").splitlines()[1:5] == [
        "Question: Capital?",
        "Correct answers: Paris; alias 0; alias 1; alias 2",
        "Wrong answers: Lyon",
        "Proposed answer: It is Paris Question: x",
    ]


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("Yes", True),
        (" **no**, it is wrong", False),
        ("Yes, there is no error", True),
        ("<think>No? Yes?</think>\nNo", False),
        ("It names the city, so: yes.", True),
        ("<think>so yes", None),
        ("Nothing to say", None),
        ("No idea", None),
        ("Yes or No", None),
        ("", None),
    ],
)
def test_read_verdict(reply, verdict):
    assert read_verdict(reply) is verdict


def test_requests_run_together_and_replies_keep_their_order(server):
    together = threading.Barrier(4, timeout=10)

    def answer(body):
        together.wait()
        return completion(body["messages"][0]["content"].upper())

    server.answer = answer
    assert EndpointJudge(server.url + "/", "m", concurrency=4).ask(list("abcdefgh")) == list("ABCDEFGH")
    assert {(path, key, body["model"]) for path, key, body in server.seen} == {
        ("/v1/chat/completions", f"Bearer {server.key}", "m")
    }


def test_the_key_is_read_at_each_call_and_never_kept(server, monkeypatch):
    server.answer = lambda _: completion(f"Yes {server.key}")
    judge = EndpointJudge(server.url, "m")
    assert judge.ask(["a"]) == ["Yes [key]"]
    assert server.key not in repr(judge) and server.key.encode() not in pickle.dumps(judge)
    monkeypatch.delenv("OPENAI_API_KEY")
    judge.ask(["a"])
    assert server.seen[-1][1] is None


def test_overload_and_dropped_connections_are_retried(server):
    replies = iter([(429, {}), (None, None), (503, {}), completion("No")])
    server.answer = lambda _: next(replies)
    assert EndpointJudge(server.url, "m", backoff=0).ask(["a"]) == ["No"]


@pytest.mark.parametrize(
    ("status", "message", "calls"),
    [
        (401, "refused the key in OPENAI_API_KEY", 1),
        (404, "HTTP 404", 1),
        (500, "HTTP 500", 3),
        (200, "no chat", 1),
    ],
)
def test_failures_are_explained_without_the_key(server, status, message, calls):
    server.answer = lambda _: (status, {"error": f"bad {server.key}"})
    with pytest.raises(HaluError, match=message) as caught:
        EndpointJudge(server.url, "m", retries=2, backoff=0).ask(["a"])
    assert server.key not in "".join(traceback.format_exception(caught.value))
    assert len(server.seen) == calls


def test_a_silent_server_times_out(server):
    server.answer = lambda _: (time.sleep(0.2), None)
    with pytest.raises(HaluError, match="timed out"):
        EndpointJudge(server.url, "m", timeout=0.05, retries=1, backoff=0).ask(["a"])


def test_a_model_that_takes_no_settings(server):
    server.answer = lambda body: (400, "Unsupported: max_tokens") if "max_tokens" in body else completion("Yes")
    assert EndpointJudge(server.url, "m").ask(["a"]) == ["Yes"]


def test_one_overlong_prompt_does_not_stop_the_rest(server):
    too_long = 400, {"error": {"code": "context_length_exceeded"}}
    server.answer = lambda body: too_long if body["messages"][0]["content"] == "long" else completion("Yes")
    assert EndpointJudge(server.url, "m").ask(["long", "short"]) == ["", "Yes"]


CAPITAL = Example("q", "q", question="What is the capital of France?", answers=("Paris",))


def labeller_at(url):
    return Labeller.for_examples(LabelConfig(judge="m", judge_url=url), QA, [CAPITAL], bare_photos=False)


@pytest.mark.parametrize(
    "unfinished",
    [
        {"message": {"content": "<think>Let me see"}},
        {"message": {"content": "No, wait, the answer may be yes"}, "finish_reason": "length"},
        {"message": {"content": None, "reasoning_content": "Let me see"}, "finish_reason": "length"},
    ],
)
def test_a_judge_that_is_cut_off_gets_more_room_or_fails(server, unfinished):
    cut_off = 200, {"choices": [unfinished]}
    server.answer = lambda body: cut_off if body["max_tokens"] < 2000 else completion("<think>Yes?</think>No")
    assert labeller_at(server.url).label([CAPITAL], ["Lyon"])[0]["hallucinated"] is True
    server.answer = lambda _: cut_off
    with pytest.raises(HaluError, match="used up 16,384 tokens before it gave a verdict"):
        labeller_at(server.url).label([CAPITAL], ["Lyon"])


def test_more_room_than_the_context_holds_is_not_taken_for_a_long_prompt(server):
    replies = {512: completion("<think>So"), 4096: (400, "maximum context length is 4096"), None: completion("Yes")}
    server.answer = lambda body: replies[body.get("max_tokens")]
    assert EndpointJudge(server.url, "m").ask(["a"]) == ["Yes"]


def test_a_row_without_a_verdict_says_why_and_the_judge_sees_no_reasoning(server):
    too_long = 400, {"error": {"code": "context_length_exceeded"}}
    server.answer = lambda body: too_long if "Lyon" in body["messages"][0]["content"] else completion("Hmm")
    rows = labeller_at(server.url).label([CAPITAL] * 2, ["Lyon", "<think>Lyon?</think>Nice"])
    assert "past its context" in rows[0]["reason"] and "neither Yes nor No" in rows[1]["reason"]


def test_each_endpoint_has_labels_of_its_own_and_its_query_stays_secret(server):
    urls = [server.url, server.url + "/other", f"{server.url}?key={server.key}x", f"{server.url}?key=other-secret"]
    specs = [json.dumps(labeller_at(url).recipe) for url in urls]
    assert len(set(specs)) == 4 and "secret" not in specs[3]
    assert labeller_at(server.url + "/").recipe == labeller_at(server.url).recipe
    for reply in ((404, "no route for key other-secret"), (401, ""), (None, None)):
        server.answer = lambda _, reply=reply: reply
        with pytest.raises(HaluError) as caught:
            EndpointJudge(urls[3], "m", retries=0).ask(["a"])
        assert "other-secret" not in str(caught.value)


def test_bad_settings_are_refused_before_any_request(server, monkeypatch):
    for url in (server.url.removeprefix("http://"), server.url.replace("//", f"//me:{server.key}@")):
        with pytest.raises(HaluError, match="URL") as caught:
            EndpointJudge(url, "m")
        assert server.key not in str(caught.value)
    monkeypatch.setenv("OPENAI_API_KEY", f"{server.key}\nmore")
    with pytest.raises(HaluError, match="holds a space"):
        EndpointJudge(server.url, "m").ask(["a"])
    assert server.seen == []


def save_judge(folder, chat_template=None, first_word="<unk>"):
    vocabulary = {word: i for i, word in enumerate([first_word, "</s>", "Yes", "yes", "No", "no", *"abcdefgh"])}
    backend = Tokenizer(models.WordLevel(vocabulary, first_word))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token=first_word, eos_token="</s>")
    tokenizer.chat_template = chat_template
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(vocabulary), max_position_embeddings=64, eos_token_id=1, **sizes)
    ).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize("opening", ["<think>\n", "[THINK]"])
def test_a_local_judge_whose_template_opens_a_think_block_is_refused_before_the_run(tmp_path, opening):
    save_judge(tmp_path, "{{ messages[0].content }} a " + opening)
    with pytest.raises(HaluError, match=r"always reasons.*labels\.judge_url"):
        Labeller.for_examples(LabelConfig(judge=str(tmp_path)), QA, [CAPITAL], bare_photos=False)


def test_a_local_judge_whose_reasoning_can_be_turned_off_is_used(tmp_path):
    template = "Use <think>. {{ messages[0].content }} <think>{% if enable_thinking is false %}</think>{% endif %}"
    save_judge(tmp_path, template)
    assert LocalJudge(str(tmp_path)).ask(["a b"])[0] in ("Yes", "No")


def test_a_local_judge_that_opens_a_think_block_itself_is_refused(tmp_path):
    model, tokenizer = save_judge(tmp_path, first_word="<think>")
    with torch.no_grad():
        model.lm_head.weight[0] = model.model(torch.tensor([tokenizer.encode("a b")])).last_hidden_state[0, -1]
    model.save_pretrained(tmp_path)
    with pytest.raises(HaluError, match="always reasons"):
        LocalJudge(str(tmp_path)).ask(["a b"])


def test_the_local_judge_equals_stock_forward_passes(tmp_path):
    model, tokenizer = save_judge(tmp_path)
    prompts = ["a b " * 20 + "c " * (7 * n % 5) + letter for n, letter in enumerate("abcdefgh")]
    chances = [model(torch.tensor([tokenizer.encode(p)])).logits[0, -1].softmax(0) for p in prompts]
    expected = ["Yes" if chance[2:4].sum() > chance[4:6].sum() else "No" for chance in chances]
    assert set(expected) == {"Yes", "No"}
    judge = LocalJudge(str(tmp_path))
    assert judge.ask(["a " * 100, *prompts]) == ["", *expected]
    assert judge.ask([]) == []
