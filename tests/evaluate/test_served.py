import json
import threading
import time
import traceback
from pathlib import Path

import pytest

from replay_trainer.cli import main
from replay_trainer.evaluate import Endpoint, Report, Slice, compare, write_model_card
from tests import bytewise, tiny
from tests.evaluate.test_compare import CHOICES, PROMPTS, nudged, run, said, save
from tests.stand_in_server import ModelServer

KEY = "sk-not-a-real-key"


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    servers = []

    def start(model=None, tokenizer=None, **options):
        servers.append(ModelServer(model or tiny.llama(), tokenizer or tiny.tokenizer(), **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture(scope="module")
def asked():
    """The right answers are what `tiny.llama()` says."""
    model = tiny.llama()
    return [
        {"prompt": text, "answer": answer, "max_new_tokens": 3} for text in PROMPTS if (answer := said(model, text))
    ]


def figures(report):
    return [value for found in report.slices.values() for value in (found.base, found.score, found.high, found.n)]


@pytest.mark.parametrize("served", ["base", "tuned", "both"])
def test_a_served_model_scores_as_it_does_in_this_process(serve, asked, served):
    base, tuned = tiny.llama(), nudged()
    chosen = [{"prompt": prompt, "choices": CHOICES, "answer": 1} for prompt in PROMPTS[:6]]
    answered = [row for row in asked if said(tuned, row["prompt"])]
    data = {"asked": answered, "chosen": chosen, "chat": tiny.rows("messages", 5, 3), "text": tiny.rows("text", 5, 2)}
    expected = run(data, base, tuned)
    found = run(data, base if served == "tuned" else serve(base).url, tuned if served == "base" else serve(tuned).url)
    assert figures(found) == pytest.approx(figures(expected), abs=1e-4) and expected.slices["asked"].drop > 0
    assert found.slices["chat"].tuned_end_chance == pytest.approx(expected.slices["chat"].tuned_end_chance, abs=1e-5)


def test_two_servers_need_no_tokenizer(serve, asked):
    assert compare(serve().url, serve().url, asked, max_drop=20, progress=False).passed


def test_beside_a_server_both_models_write_whole_answers_to_the_suite(serve):
    encode = bytewise.tokenizer()
    model = bytewise.scripted(encode, bytewise.says(bytewise.ANSWER, "9", bytewise.END))
    server = serve(model, encode, echoes=False)
    report = run(Slice("standard", limit=3), model, server.url, encode)
    assert len(report.slices) == 13 and not any(found.drop or found.unanswered for found in report.slices.values())
    assert all(body["messages"][-1]["role"] == "user" for body in server.seen) and "whole answers" in str(report)


def test_slices_that_need_log_probabilities_are_refused_by_name_before_any_scoring(serve, asked):
    server = serve(echoes=False)
    with pytest.raises(ValueError, match=r"slices \['text'\] need the log-probabilities"):
        run({"asked": asked, "text": tiny.rows("text", 5, 2)}, tuned=server.url)
    assert len(server.seen) == 2
    with pytest.raises(ValueError, match=r"logs.*not a served one"):
        run({"logs": Slice(asked, metric="drift")}, tuned=server.url)


def test_a_server_with_another_vocabulary_is_refused(serve):
    encode = bytewise.tokenizer()
    with pytest.raises(ValueError, match="reads the tokenizer's ids as other text"):
        run(tiny.rows("text", 5, 2), tuned=serve(bytewise.llama(), encode).url)


def changed(reply, usage=None, **choice):
    return 200, {"choices": [reply["choices"][0] | choice], "usage": usage}


FAULTS = {
    "empty answer": lambda reply: changed(reply, message={"content": " "}, finish_reason="stop"),
    "answer cut by the server": lambda reply: changed(reply, {"completion_tokens": 1}, finish_reason="length"),
    "unfinished answer": lambda reply: changed(reply, finish_reason=None),
    "filtered answer": lambda reply: changed(reply, finish_reason="content_filter"),
    "malformed answer": lambda reply: (200, b'{"choices": [{"mess'),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_failed_item_is_counted_and_is_neither_wrong_nor_harmless(serve, asked, cause):
    server, bad = serve(), {row["prompt"] for row in asked[:3]}
    server.fault = lambda body, reply: FAULTS[cause](reply) if body["messages"][0]["content"] in bad else None
    report = run({"asked": asked}, tuned=server.url, max_drop="accuracy=25,overall_accuracy=25")
    found = report.slices["asked"]
    assert (found.base, found.score, found.n) == (100, 100, len(asked) - 3) and found.high < 25
    assert found.unanswered == {f"{cause} (tuned)": 3} and f"{cause} (tuned) 3" in str(report)
    assert found.verdict == report.overall["accuracy"].verdict == report.verdict == "inconclusive"


def test_a_pass_stands_if_it_would_with_the_failed_items_lost(serve, asked):
    server, bad = serve(), asked[0]["prompt"]
    server.fault = lambda body, reply: FAULTS["empty answer"](reply) if body["messages"][0]["content"] == bad else None
    report = run(asked, tuned=server.url, max_drop=40)
    report.save("report.json")
    assert report.passed and Report.load("report.json") == report
    server.fault = lambda body, reply: FAULTS["empty answer"](reply)
    with pytest.raises(ValueError, match="answered no item"):
        run(asked, tuned=server.url)


def test_requests_run_side_by_side_and_are_tried_again(serve, asked):
    server, refused, meeting = serve(), set(), threading.Barrier(4, timeout=20)

    def fault(body, reply):
        if (prompt := body["messages"][0]["content"]) not in refused:
            refused.add(prompt)
            return 429 if len(refused) % 2 else 503, {}
        if len(server.seen) > 2 and not meeting.broken:
            meeting.wait()
            meeting.abort()

    server.fault = fault
    assert run(asked, tuned=Endpoint(server.url, concurrency=4)).slices["retention"].score == 100 and meeting.broken


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda body, _: (429, {}), "answered 429.*Lower its concurrency"),
        (lambda body, _: (401, {"error": {"message": f"Bad {body['authorization']}"}}), r"Bearer \[key\].*OPENAI_API"),
        (lambda body, _: time.sleep(0.5), "no answer within 0.2 s"),
        (None, "cannot be reached"),
    ],
)
def test_an_endpoint_that_does_not_answer_is_an_error_without_the_key(serve, asked, monkeypatch, fault, message):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    (server := serve()).fault = fault
    if fault is None:
        server.close()
    with pytest.raises(ConnectionError, match=message) as caught:
        run(asked, tuned=Endpoint(server.url, "tiny", retries=0, timeout=0.2 if "within" in message else 60))
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_the_command_sends_the_key_and_stores_neither_it_nor_the_host(serve, asked, monkeypatch, capsys):
    monkeypatch.setenv("MY_KEY", KEY)
    server = serve()
    Path("asked.jsonl").write_text("\n".join(map(json.dumps, asked)))
    flags = "--retention asked.jsonl --max-drop 30 --json out/report.json --endpoint-key-variable MY_KEY --no-cache"
    assert main(["compare", save(tiny.llama(), "base"), server.url, *flags.split()]) == 0
    write_model_card(Report.load("out/report.json"), "out")
    written = "".join([*capsys.readouterr(), *(Path("out", name).read_text() for name in ("report.json", "README.md"))])
    assert {body["authorization"] for body in server.seen} == {f"Bearer {KEY}"} and "tiny.gguf" in written
    assert not [secret for secret in (KEY, "127.0.0.1", "private") if secret in written]


def test_options_that_a_server_refuses_are_dropped_with_a_notice(serve, asked):
    (server := serve()).fault = lambda body, _: (400, {}) if "chat_template_kwargs" in body else None
    report = run([row | {"chat_template_kwargs": {"enable_thinking": False}} for row in asked], tuned=server.url)
    assert report.slices["retention"].score == 100 and "refused the items' chat_template_kwargs" in str(report)


def test_bad_endpoints_are_named(serve, asked):
    with pytest.raises(ValueError, match=r"\['a', 'b'\]. Name one"):
        run(asked, tuned=(server := serve(names="ab")).url)
    assert run(asked[:2], tuned=f"{server.url}/#b").settings["tuned"]["model"] == server.seen[-1]["model"] == "b"
    for url, options in ((f"http://me:{KEY}@127.0.0.1/v1", {}), (server.url, {"key_variable": KEY})):
        with pytest.raises(ValueError, match="key") as caught:
            Endpoint(url, **options)
        assert KEY not in str(caught.value)
    with pytest.raises(ValueError, match="its own chat template"):
        run(asked, tuned=f"{server.url}#a", chat_template=tiny.TEMPLATE)


def test_a_row_that_only_one_side_would_cut_is_refused(serve):
    long = " ".join(tiny.WORDS * 2)
    with pytest.raises(ValueError, match="different token ids"):
        run([{"text": long}], serve().url)
    with pytest.raises(ValueError, match="only the server would get them whole"):
        run([{"prompt": long, "answer": "w1", "max_new_tokens": 3}], tuned=serve().url)


def test_an_echo_that_leaves_out_a_token_is_not_read(serve):
    def drop_first(body, reply):
        for column in reply["choices"][0]["logprobs"].values():
            del column[1]

    (server := serve()).fault = drop_first
    with pytest.raises(ValueError, match="need the log-probabilities"):
        run(tiny.rows("text", 5, 2), tuned=server.url)
