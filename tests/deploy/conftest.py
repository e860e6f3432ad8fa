import pytest
from prometheus_client.parser import text_string_to_metric_families

from app.serving.metrics import Metrics, WorkerLoad
from runner import EngineStats


@pytest.fixture(scope="session")
def series():
    """Each name that /metrics gives, with the labels that it has once Prometheus has scraped it."""
    metrics = Metrics(
        lambda: WorkerLoad(
            ready=True, capacity=1, in_flight=0, queued=0, queued_bytes=0, engine=EngineStats()
        )
    )
    metrics.requests.labels(route="/llm", outcome="ok")
    families = text_string_to_metric_families(metrics.render().decode())
    return {sample.name: {"instance", *sample.labels} for family in families for sample in family.samples}
