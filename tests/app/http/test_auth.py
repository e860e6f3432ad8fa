import re

import pytest
from fastapi.routing import iter_route_contexts

from app.api import create_app
from app.settings import Settings
from tests.app.server import HELLO, serving

PUBLIC = {
    *("/", "/docs", "/openapi.json", "/health", "/ready", "/capacity", "/status", "/version", "/metrics"),
    *("/hardware/info", "/hardware/stats"),
}
ADMIN_ONLY = {"/v1/load_lora_adapter", "/v1/unload_lora_adapter"}
ROUTES = [
    (method, route.path)
    for route in iter_route_contexts(create_app(Settings.model_construct()).routes)
    for method in sorted(route.methods)
]


@pytest.fixture(scope="module")
def guarded(long_model):
    with serving(long_model, auth_token="pässword", admin_token="boss") as server:
        yield server


def bearer(token):
    return {"Authorization": f"bearer {token}".encode()}


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_every_route_is_guarded_or_known_to_be_public(guarded, method, path):
    def send(headers):
        return guarded.http.request(method, re.sub(r"{.*}", "0", path), headers=headers)

    if path in PUBLIC:
        assert send({}).status_code == 200
        return
    for headers in ({}, bearer("pässwor"), bearer("password"), {"Authorization": "Basic boss"}):
        response = send(headers)
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert send(bearer("boss")).status_code in (200, 400, 404)
    assert send(bearer("pässword")).status_code in ((403,) if path in ADMIN_ONLY else (200, 400, 404))


def test_clients_token_does_not_reach_the_slots(guarded):
    def statuses(token):
        body = {"messages": HELLO, "max_tokens": 1, "id_slot": 0}
        chosen = guarded.http.post("/llm", json=body, headers=bearer(token))
        return [
            chosen.status_code,
            guarded.http.post("/slots/0?action=erase", headers=bearer(token)).status_code,
        ]

    assert statuses("pässword") == [403, 403]
    assert statuses("boss") == [200, 200]
