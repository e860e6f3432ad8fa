import json
import re

import promql_parser
import pytest

from tests.e2e.worker import ROOT

DASHBOARD = json.loads((ROOT / "docker/grafana/dashboard.json").read_text())
QUERIES = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]


@pytest.mark.parametrize("query", QUERIES, ids=lambda query: query["expr"])
def test_each_query_uses_metrics_and_labels_that_exist(query, series):
    nodes = []
    promql_parser.walk(promql_parser.parse(query["expr"].replace("$__rate_interval", "1m")), nodes.append)
    nodes += [node.vector_selector for node in nodes if isinstance(node, promql_parser.MatrixSelector)]
    selectors = [node for node in nodes if isinstance(node, promql_parser.VectorSelector)]

    labels = set(re.findall(r"{{(\w+)}}", query.get("legendFormat", "")))
    for node in nodes:
        if isinstance(node, promql_parser.AggregateExpr) and node.modifier:
            labels.update(node.modifier.labels)

    assert selectors
    for selector in selectors:
        assert labels | {matcher.name for matcher in selector.matchers.matchers} <= series[selector.name]


def test_the_list_of_workers_comes_from_a_metric_that_exists(series):
    (worker,) = [variable for variable in DASHBOARD["templating"]["list"] if variable["name"] == "worker"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", worker["query"]).groups()
    assert label in series[metric]


def test_the_manual_lists_exactly_the_metrics_that_exist(series):
    listed = set(re.findall(r"`(llm_runner_\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    ours = {name for name in series if name.startswith("llm_runner_") and not name.endswith("_created")}
    assert listed == {re.sub(r"_(bucket|count|sum)$", "", name) for name in ours}
