import json
import signal
import threading
import time
import traceback
from contextlib import nullcontext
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
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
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


def test_the_suite_scores_the_same_behind_a_server_without_its_likelihoods(serve):
    encode = bytewise.tokenizer()
    model = bytewise.scripted(encode, bytewise.says(bytewise.ANSWER, "9", bytewise.END))
    model.config.max_position_embeddings = 2048
    server = serve(model, encode, echoes=False)
    served, local = (run(Slice("standard", limit=3), model, tuned, encode) for tuned in (server.url, model))
    assert served.overall == local.overall and served.health == local.health
    assert local.slices.keys() - served.slices.keys() == {"knowledge", "plain_text"}
    assert all(body["messages"][-1]["role"] == "user" for body in server.seen)
    assert any(body.get("tools") for body in server.seen)


def test_a_server_that_refuses_tools_gets_the_rest_of_the_suite(serve):
    encode = bytewise.tokenizer()
    model = bytewise.scripted(encode, bytewise.says(bytewise.ANSWER, "9", bytewise.END))
    server = serve(model, encode, echoes=False)
    server.fault = lambda body, _: (400, {"error": {"message": "No tools."}}) if body.get("tools") else None
    report = run(Slice("standard", limit=2), model, server.url, encode)
    assert "tools" not in report.slices and "math" in report.slices and "refuses requests that offer" in str(report)


def test_a_servers_thoughts_get_room_and_its_calls_are_read(serve):
    encode = bytewise.tokenizer()
    server = serve(bytewise.scripted(encode, bytewise.says(bytewise.ANSWER, bytewise.END)), encode, names=("a", "b"))

    def reply(body, _):
        call = {"id": "1", "type": "function", "function": {"name": "paint", "arguments": '{"to": 1}'}}
        message, reason = {"content": None, "reasoning_content": "Hm.", "tool_calls": [call]}, "tool_calls"
        if body["model"] == "b":
            call["function"]["arguments"] = '{"to": '
            del message["reasoning_content"]
        elif body["max_tokens"] < 1000:
            message, reason = {"content": None, "reasoning_content": "Hm"}, "length"
        return 200, {"choices": [{"finish_reason": reason, "message": {"role": "assistant", **message}}]}

    server.fault = reply
    tools = [{"type": "function", "function": {"name": "paint"}}]
    rows = [{"prompt": f"{n}?", "tools": tools, "ground_truth": [{"paint": {"to": [1]}}]} for n in range(20)]
    report = compare(f"{server.url}#a", f"{server.url}#b", Slice(rows, metric="tool_call"), progress=False)
    assert (report.slices["retention"].base, report.slices["retention"].score) == (100, 0)
    assert {check.check for check in report.health if check.verdict == "fail"} >= {"lost_thinking", "malformed_call"}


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


INCOMPLETE = {
    "empty answer": lambda reply: changed(reply, message={"content": " "}, finish_reason="stop"),
    "no answer within the token limit": lambda reply: changed(
        reply, message={"content": None, "reasoning": "Hmm"}, finish_reason="length"
    ),
    "answer cut by the server": lambda reply: changed(reply, {"completion_tokens": 1}, finish_reason="length"),
    "unfinished answer": lambda reply: changed(reply, finish_reason=None),
    "filtered answer": lambda reply: changed(reply, finish_reason="content_filter"),
}
FAILURES = {
    "malformed answer": lambda reply: (200, b'{"choices": [{"mess'),
    "rejected request": lambda reply: (400, {"error": {"message": "Too long for max_completion_tokens."}}),
    "no answer": lambda reply: (500, {}),
}


def failing_on(server, rows, fault):
    prompts = {row["prompt"] for row in rows}
    server.fault = lambda body, reply: fault(reply) if body["messages"][0]["content"] in prompts else None
    return Endpoint(server.url, retries=1)


@pytest.mark.parametrize("cause", INCOMPLETE)
def test_an_empty_or_cut_off_answer_is_wrong_whatever_the_check(serve, asked, cause):
    anything = [row | {"pattern": ".*"} for row in asked]
    report = run({"asked": anything}, tuned=failing_on(serve(), asked[:3], INCOMPLETE[cause]), max_drop=5)
    found = report.slices["asked"]
    assert (found.base, found.n, report.verdict) == (100, len(asked), "fail")
    assert found.drop == pytest.approx(300 / len(asked)) and f"count as wrong: {cause} (tuned) 3" in str(report)


@pytest.mark.parametrize("cause", FAILURES)
def test_a_failed_item_is_counted_and_is_neither_wrong_nor_harmless(serve, asked, cause, monkeypatch):
    server = serve()
    monkeypatch.setattr(server, "reply", lambda body: ModelServer.reply(server, {"max_tokens": 3} | body))
    served = failing_on(server, asked[:3], FAILURES[cause])
    report = run({"asked": asked}, tuned=served, max_drop="accuracy=25,overall_accuracy=25")
    found = report.slices["asked"]
    assert (found.base, found.score, found.n) == (100, 100, len(asked) - 3) and found.high < 25
    assert found.unanswered == {f"{cause} (tuned)": 3} and f"{cause} (tuned) 3" in str(report)
    assert found.verdict == report.overall["accuracy"].verdict == report.verdict == "inconclusive"
    assert "max_tokens" in server.seen[-1]


def test_a_pass_stands_if_it_would_with_the_failed_items_lost(serve, asked):
    report = run(asked, tuned=failing_on(server := serve(), asked[:1], FAILURES["malformed answer"]), max_drop=40)
    report.save("report.json")
    assert report.passed and Report.load("report.json") == report
    with pytest.raises(ValueError, match="answered no item"):
        run(asked, tuned=failing_on(server, asked, FAILURES["malformed answer"]))


def test_a_server_that_goes_down_is_an_error_without_every_item_being_tried(serve, asked):
    (server := serve()).fault = lambda body, reply: (503, {}) if len(server.seen) > 2 else None
    with pytest.raises(ConnectionError, match="answered 503"):
        run(asked * 20, tuned=Endpoint(server.url, concurrency=1, retries=0))
    assert len(server.seen) < 10 * len(asked)


def test_an_interrupt_ends_the_retries(serve, asked):
    def fault(body, reply):
        if len(server.seen) == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
        return (503, {}) if len(server.seen) > 1 else None

    (server := serve()).fault, before = fault, signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(asked, tuned=Endpoint(server.url, concurrency=1, retries=50))
        time.sleep(0.4)
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(server.seen) == 2


@pytest.mark.parametrize(
    ("name", "author", "is_same"),
    [
        ("tune", "tune:latest", True),
        ("gpt-4o", "gpt-4o-2024-08-06", True),
        ("tune", "/models/tune.gguf", True),
        ("tune", "tune-base", False),
        ("ours/tune", "theirs/tune", False),
        ("tune-0301", "tune", False),
    ],
)
def test_a_reply_from_another_model_is_an_error(serve, asked, name, author, is_same):
    (server := serve()).fault = lambda body, reply: (200, reply | {"model": author})
    for rows in (asked, tiny.rows("text", 3, 2)):
        with nullcontext() if is_same else pytest.raises(OSError, match=f"but answered as '{author}'"):
            assert run(rows, tuned=f"{server.url}#{name}").slices["retention"].drop == pytest.approx(0, abs=1e-4)


def test_the_token_limit_uses_the_parameter_name_that_the_server_accepts(serve, asked, monkeypatch):
    server = serve()
    monkeypatch.setattr(server, "reply", lambda body: ModelServer.reply(server, body | {"max_tokens": 3}))
    refusal = 400, {"error": {"message": "Use max_completion_tokens."}}
    server.fault = lambda body, _: refusal if "max_tokens" in body else None
    assert run(asked, tuned=server.url).slices["retention"].score == 100
    assert {body["max_completion_tokens"] for body in server.seen[1:]} == {3}


def test_two_servers_that_end_no_answer_to_the_suite_get_no_pass(serve):
    encode = bytewise.tokenizer()
    rambling = bytewise.scripted(encode, bytewise.says(bytewise.ANSWER, "H", "m", "m"))
    urls = [serve(rambling, encode, echoes=False).url for _ in range(2)]
    report = compare(*urls, Slice("standard:quick", limit=2), max_drop="accuracy=99", progress=False)
    assert report.verdict == "inconclusive" and "finished no answer" in str(report)


def test_openais_key_and_headers_go_only_to_the_server_that_they_are_for(serve, asked, monkeypatch):
    for name in ("API_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway-Key: {KEY}\nAuthorization: Bearer {KEY}")
    theirs, other = serve(), serve()
    monkeypatch.setenv("OPENAI_BASE_URL", theirs.url)
    compare(theirs.url, other.url, asked[:2], progress=False)
    assert {body["authorization"] for body in theirs.seen} == {f"Bearer {KEY}"} and KEY not in str(other.seen)


def test_the_command_sends_each_server_only_its_own_key(serve, asked, monkeypatch, capsys):
    monkeypatch.setenv("MY_KEY", KEY)
    first, second = serve(), serve()
    Path("asked.jsonl").write_text("\n".join(map(json.dumps, asked[:2])))
    command = ["compare", first.url, second.url, "--retention", "asked.jsonl", "--endpoint-key-variable"]
    assert main([*command, "MY_KEY"]) == 2 and "URL=NAME" in capsys.readouterr().err and not first.seen
    assert main([*command, f"{second.url}=MY_KEY"]) == 0
    assert [KEY in str(server.seen) for server in (first, second)] == [False, True]


def test_a_parsed_call_is_right_in_any_order_of_its_arguments(serve):
    call = {"type": "function", "function": {"name": "tide", "arguments": {"town": "Oslo", "day": 3}}}
    rows = [{"messages": [bytewise.turn("user", "w1"), bytewise.turn("assistant", "", tool_calls=[call])]}]
    urls = []
    for arguments in ('{"day":3,"town":"Oslo"}', '{"day":4,"town":"Oslo"}'):
        message = {"tool_calls": [call | {"function": {"name": "tide", "arguments": arguments}}]}
        (server := serve()).fault = lambda _, reply, own=message: changed(
            reply, message=own, finish_reason="tool_calls"
        )
        urls.append(server.url)
    found = compare(*urls, Slice(rows, metric="exact_match", max_new_tokens=2), progress=False).slices["retention"]
    assert (found.base, found.score) == (100, 0)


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
    timeout = 0.2 if "within" in message else 60
    (server := serve()).fault = fault
    if fault is None:
        server.close()
    with pytest.raises(ConnectionError, match=message) as caught:
        run(asked, tuned=Endpoint(server.url, "tiny", key_variable="OPENAI_API_KEY", retries=0, timeout=timeout))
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


def test_echoed_logprobs_that_omit_a_token_are_not_used(serve):
    def drop_first(body, reply):
        for column in reply["choices"][0]["logprobs"].values():
            del column[1]

    (server := serve()).fault = drop_first
    with pytest.raises(ValueError, match="need the log-probabilities"):
        run(tiny.rows("text", 5, 2), tuned=server.url)
