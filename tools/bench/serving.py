"""Times a server of OpenAI's API, such as `nybble serve`, with clients that all stream at once.

In each round, every client asks for one completion of a prompt of random tokens. Each round with
new prompts is followed by one with the same prompts, which a server then has in its cache. That one
times little but generation, as `nybble bench --sequences` does. The first two only warm up.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import http.client
import json
import os
import random
import statistics
import sys
import threading
import time
import urllib.parse
from typing import Any

TOKENS = range(10, 500)  # Every vocabulary has these.


@dataclasses.dataclass
class Answer:
    asked: float
    began: float  # When the first event with text came.
    ended: float
    tokens: int


def stream(url: str, body: dict[str, Any], start: threading.Barrier) -> Answer:
    parts = urllib.parse.urlsplit(url)
    data = json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("NYBBLE_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    with contextlib.closing(http.client.HTTPConnection(parts.netloc)) as connection:
        start.wait()
        asked = time.perf_counter()
        connection.request("POST", "/v1/completions", data, headers)
        response = connection.getresponse()
        if response.status != 200:
            raise OSError(f"status {response.status}: {response.read().decode()}")
        first = response.readline()
        began = time.perf_counter()
        rest = response.read()
        ended = time.perf_counter()
    lines = [line for line in (first + rest).splitlines() if line.startswith(b"data: {")]
    tokens = (json.loads(lines[-1][6:]).get("usage") or {}).get("completion_tokens")
    if tokens != body["max_tokens"]:
        raise OSError(f"an answer is not whole, and ends with {lines[-1].decode()}")
    return Answer(asked, began, ended, tokens)


def run_round(options: argparse.Namespace, prompts: list[list[int]]) -> list[Answer]:
    body = {
        "max_tokens": options.generated_tokens,
        "temperature": options.temperature,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    start = threading.Barrier(len(prompts))
    with concurrent.futures.ThreadPoolExecutor(len(prompts)) as pool:
        return list(
            pool.map(lambda each: stream(options.url, body | {"prompt": each}, start), prompts)
        )


def summarize(rounds: list[list[Answer]]) -> dict[str, Any]:
    """A round lasts from its first request to the end of its last answer."""
    speeds = [
        sum(each.tokens for each in answers)
        / (max(each.ended for each in answers) - min(each.asked for each in answers))
        for answers in rounds
    ]
    waits = [each.began - each.asked for answers in rounds for each in answers]
    return {
        "tokens": sum(each.tokens for answers in rounds for each in answers),
        "tokens_per_second": statistics.mean(speeds),
        "deviation": statistics.stdev(speeds) if len(speeds) > 1 else 0.0,
        "first_token_seconds": statistics.median(waits),
        "slowest_first_token_seconds": max(waits),
    }


def measure(options: argparse.Namespace, clients: int) -> list[dict[str, Any]]:
    rounds: dict[str, list[list[Answer]]] = {"new": [], "cached": []}
    for _ in range(1 + options.repetitions):
        prompts = [random.choices(TOKENS, k=options.prompt_tokens) for _ in range(clients)]
        for each in rounds.values():
            each.append(run_round(options, prompts))
    return [
        {"clients": clients, "prompts": kind} | summarize(each[1:]) for kind, each in rounds.items()
    ]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("url", help="such as http://127.0.0.1:8000")
    add("--clients", type=positive, nargs="+", default=[1, 8, 64])
    add("--prompt-tokens", type=positive, default=257, help="by default whole pages and one more")
    add("--generated-tokens", type=positive, default=256)
    add("--temperature", type=float, default=1)
    add("--repetitions", type=positive, default=3)
    add("--json", action="store_true")
    options = parser.parse_args()
    try:
        results = [row for clients in options.clients for row in measure(options, clients)]
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"{options.url}: {error}")
    if options.json:
        print(json.dumps({"results": results}))
        return
    print("clients  prompts           tokens/s  first token, ms: median  slowest")
    for row in results:
        speed = f"{row['tokens_per_second']:.1f} ± {row['deviation']:.1f}"
        waits = row["first_token_seconds"] * 1000, row["slowest_first_token_seconds"] * 1000
        print(f"{row['clients']:7}  {row['prompts']:7}  {speed:>17}", end="")
        print(f"  {waits[0]:23.1f}  {waits[1]:7.1f}")


if __name__ == "__main__":
    main()
