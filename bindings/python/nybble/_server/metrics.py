"""What /metrics tells Prometheus."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from nybble._engine import Engine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(self)
        prometheus.ProcessCollector(registry=self.registry)
        counter = functools.partial(prometheus.Counter, namespace="nybble", registry=self.registry)
        histogram = functools.partial(
            prometheus.Histogram, namespace="nybble", registry=self.registry, buckets=_SECONDS
        )
        self.responses = counter("responses", "Responses, by their status", ["status"])
        self.abandoned = counter("abandoned", "Answers whose client left")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts")
        self.reused_tokens = counter("reused_tokens", "Tokens of prompts that were in the cache")
        self.generated_tokens = counter("generated_tokens", "Tokens that were generated")
        self.first_token = histogram("first_token_seconds", "From a request to its first token")
        self.answer = histogram("answer_seconds", "From a request to its last token")

    def collect(self) -> Iterator[Metric]:
        usage = self._engine.usage
        for name, meaning, value in (
            ("running", "Sequences that are in the batch", usage.running),
            ("waiting", "Sequences that wait for a place", usage.waiting),
            ("held_tokens", "Tokens of the cache that running sequences hold", usage.held_tokens),
            ("cache_tokens", "The cache's size", self._engine.cache_tokens),
        ):
            yield GaugeMetricFamily(f"nybble_{name}", meaning, value)
        for name, meaning, value in (
            ("preemptions", "How often a sequence gave its pages up", usage.preemptions),
            ("drafted_tokens", "Guesses that were checked", usage.drafted_tokens),
            ("accepted_tokens", "Guesses that saved a step", usage.accepted_tokens),
        ):
            yield CounterMetricFamily(f"nybble_{name}", meaning, value)
