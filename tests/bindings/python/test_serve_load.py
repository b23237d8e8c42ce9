"""The server under many clients, bad clients, signals and faults."""

import concurrent.futures
import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import openai
import pytest
import requests
from chat_models import HELLO, command, serving, write_model

import nybble
from nybble._server import server as servers
from nybble._server.guard import Access

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.
# It would take minutes.
ENDLESS = {"prompt": "x", "max_tokens": 65000, "ignore_eos": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("load") / "reciter.gguf")


def metric(url, name):
    return float(re.search(f"^{name} (.*)", requests.get(f"{url}/metrics").text, re.MULTILINE)[1])


def wait_until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def ask(port, body):
    """A client with a small buffer, which reads only when it is told to."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", port))
    data = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}"
    client.sendall(f"{head}\r\n\r\n{data}".encode())
    return client


def test_64_clients_of_which_a_tenth_leave_or_stall(path):
    model = nybble.LanguageModel(nybble.create_backend("cpu", threads=1), path)
    alone = nybble.Engine(model, context=999, sequences=1, batch_invariant=True)
    options = {"temperature": 2, "most_tokens": 60, "stop_at_end": False}
    expected = [alone.chat(HELLO, seed=seed, **options) for seed in range(57)]
    expected = [(each.reasoning, each.text, 60) for each in expected]

    def listen(seed):
        *chunks, last = server.client.chat.completions.create(
            model="any",
            messages=HELLO,
            temperature=2,
            seed=seed,
            max_tokens=60,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
        texts = (
            "".join(each.get(key, "") for each in deltas)
            for key in ("reasoning_content", "content")
        )
        return *texts, last.usage.completion_tokens

    def storm(pool):
        bad = [ask(server.port, ENDLESS | {"stream": True, "logprobs": 1}) for _ in range(7)]
        assert all(client.recv(99).startswith(b"HTTP/1.1 200") for client in bad)
        answers = pool.map(listen, range(57))
        assert next(answers) == expected[0]
        for client in bad[:4]:
            client.close()
        assert list(answers) == expected[1:]
        wait_until(lambda: metric(server.url, "nybble_running") == 3)
        for client in bad[4:]:
            client.close()
        wait_until(lambda: metric(server.url, "nybble_held_tokens") == 0)

    def memory():
        return metric(server.url, "process_resident_memory_bytes")

    with (
        serving(path, "--batch-invariant") as server,
        concurrent.futures.ThreadPoolExecutor(57) as pool,
    ):
        storm(pool)  # It starts the threads, and touches the cache's pages.
        before = memory()
        storm(pool)
        storm(pool)
        wait_until(lambda: memory() < before + (8 << 20))
        assert metric(server.url, "nybble_abandoned_total") == 3 * 7


def test_a_full_queue_refuses_until_a_client_leaves(path):
    with serving(path, "--sequences", 1, "--queue", 2) as server:
        with ask(server.port, ENDLESS | {"n": 2}):
            wait_until(lambda: metric(server.url, "nybble_waiting") == 1)
            with pytest.raises(openai.RateLimitError):
                server.client.completions.create(model="any", prompt="x", n=2)
            with ask(server.port, ENDLESS):
                wait_until(lambda: metric(server.url, "nybble_waiting") == 2)
                with pytest.raises(openai.RateLimitError):
                    server.client.completions.create(model="any", prompt="x")
        wait_until(lambda: metric(server.url, "nybble_abandoned_total") == 2)
        wait_until(lambda: metric(server.url, "nybble_held_tokens") == 0)
        assert len(server.client.completions.create(model="any", prompt="x", n=3).choices) == 3
        with pytest.raises(openai.BadRequestError, match="holds 3"):
            server.client.completions.create(model="any", prompt="x", n=4)


def test_sigterm_lets_a_running_answer_end(path):
    with serving(path) as server:
        options = {"max_tokens": 4000, "extra_body": {"ignore_eos": True}}
        chunks = server.client.completions.create(
            model="any", prompt="x", stream=True, stream_options={"include_usage": True}, **options
        )
        next(chunks)
        server.process.terminate()
        assert list(chunks)[-1].usage.completion_tokens == 4000
        assert server.process.wait(60) == 0


def test_a_second_interrupt_ends_it_at_once(path):
    with serving(path) as server, ask(server.port, ENDLESS | {"n": 64, "stream": True}) as client:
        assert client.recv(99).startswith(b"HTTP/1.1 200")
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(OSError):
            wait_until(lambda: not requests.get(f"{server.url}/health").ok)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0


def test_a_key_a_name_an_origin_and_the_mock(path):
    origin = "https://example.com"
    options = ["--name", "a/b", "--allow-origin", origin, "--allow-host", "Box", "--context", 64]
    with serving(path, *options, NYBBLE_API_KEY="secret", NYBBLE_BACKEND="mock") as server:
        create = server.client.completions.create
        assert create(model="a/b", prompt="<think>", max_tokens=1, temperature=0).choices[0].text
        with pytest.raises(openai.NotFoundError, match="a/b"):
            create(model="other", prompt="x")
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="secre").models.list()
        assert requests.get(f"{server.url}/metrics").status_code == 401
        assert requests.get(f"{server.url}/health", headers={"Host": "box:1"}).ok
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        allowed = requests.options(f"{server.url}/v1/completions", headers=asking).headers
        assert allowed["Access-Control-Allow-Origin"] == origin


def test_what_it_cannot_listen_on(path, monkeypatch):
    monkeypatch.delenv("NYBBLE_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, status, cause in [
            (["--host", "0.0.0.0"], 2, "NYBBLE_API_KEY"),
            (["--port", taken.getsockname()[1]], 1, "in use"),
        ]:
            result = subprocess.run(
                command("serve", path, *options), capture_output=True, text=True, timeout=60
            )
            assert result.returncode == status
            assert cause in result.stderr and result.stderr.count("\n") == 1


@contextlib.contextmanager
def serving_here(backend, path):
    engine = nybble.Engine(nybble.LanguageModel(backend, path), sequences=1)
    server = servers.Server(engine, Access(), "reciter", True, 9)
    listener = servers.listen(socket.AF_INET, ("127.0.0.1", 0))
    port = listener.getsockname()[1]
    thread = threading.Thread(target=server.run, args=[listener])
    thread.start()
    try:
        yield f"http://127.0.0.1:{port}", port
    finally:
        server.stop()
        thread.join()


def test_faults_of_the_device(mock, control, path):
    with serving_here(mock, path) as (url, _):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)

        def complete(**options):
            return client.completions.create(model="", prompt="x", max_tokens=1, **options)

        control.inject(operation="Sample")
        with pytest.raises(openai.APIError, match="Sample"):
            list(complete(stream=True))
        assert complete().usage.completion_tokens == 1
        control.lose_device()
        with pytest.raises(openai.InternalServerError):
            complete()
        assert requests.get(f"{url}/health").status_code == 503


def test_patience_with_a_stalled_client_ends(path, monkeypatch):
    monkeypatch.setattr("nybble._server.server.PATIENCE_SECONDS", 1)
    monkeypatch.setattr("nybble._server.guard.PATIENCE_SECONDS", 0.2)
    with serving_here(nybble.create_backend("cpu", threads=1), path) as (url, port):
        with ask(port, ENDLESS | {"stream": True, "logprobs": 20}):
            wait_until(lambda: metric(url, "nybble_abandoned_total") == 1)
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            assert client.recv(99).startswith(b"HTTP/1.1 408")


def test_the_benchmark_counts_every_token(path):
    script = Path(__file__).parents[3] / "tools" / "bench" / "serving.py"
    with serving(path) as server:
        options = "--clients 3 --prompt-tokens 33 --generated-tokens 5 --repetitions 2 --json"
        printed = subprocess.check_output([sys.executable, script, server.url, *options.split()])
        new, cached = json.loads(printed)["results"]
        assert metric(server.url, "nybble_generated_tokens_total") == 3 * 5 * 2 * (1 + 2)
        assert metric(server.url, "nybble_reused_tokens_total") == 3 * 32 * (1 + 2)
    assert (new["prompts"], cached["prompts"], cached["tokens"]) == ("new", "cached", 3 * 5 * 2)
    assert 0 < new["first_token_seconds"] <= new["slowest_first_token_seconds"]
