"""Defines the server's metrics, in Prometheus's format."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_LATEST
from starlette.responses import Response

from ..llm import Model

_FIRST_TOKEN_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250
_BETWEEN_TOKENS_SECONDS = 0.0005, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.125, 0.25, 0.5, 1, 2.5, 10


class Metrics:
    """Holds the metrics. `count_open` returns how many answers the open requests have asked for and not finished."""

    def __init__(self, model: Model, name: str, count_open: Callable[[], int]) -> None:
        registry = self._registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"nvfp4_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"nvfp4_{name}", meaning, buckets=buckets, registry=registry)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(f"nvfp4_{name}", meaning, registry=registry).set_function(read)

        Info("nvfp4_model", "The served model.", registry=registry).info({"name": name, "device": model.device})
        self.requests = counter("requests", "Requests that have ended.", "route", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens read, cached ones included.")
        self.cached_tokens = counter("cached_tokens", "Tokens of prompts that came from the prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens written.")
        self.accepted_drafts = counter("accepted_draft_tokens", "Tokens written that were drafts, and cost no step.")
        self.first_token = histogram(
            "time_to_first_token_seconds", "From a request to an answer's first token.", _FIRST_TOKEN_SECONDS
        )
        self.between_tokens = histogram(
            "time_between_tokens_seconds", "From one token of an answer to the next.", _BETWEEN_TOKENS_SECONDS
        )
        gauge("requests_running", "Answers that have a place in the steps.", lambda: model.activity.running)
        gauge(
            "requests_waiting", "Answers that wait for a place.", lambda: max(count_open() - model.activity.running, 0)
        )
        gauge("cache_used_bytes", "The cache that running answers hold.", lambda: model.activity.used_bytes)
        gauge("cache_kept_bytes", "The cache that finished answers have left.", lambda: model.activity.kept_bytes)

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
