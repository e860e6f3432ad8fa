"""TLS, browsers' origins, a proxy's prefix and a model's several names."""

import os
import ssl
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from app.server import make_server
from app.settings import Settings, SettingsError
from tests.app.server import CHAT, HELLO, connect, serving
from tests.e2e.worker import ROOT
from tests.programs import require

ORIGIN = {"Origin": "https://app.example"}
TOKEN = {"Authorization": "Bearer k"}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    words = "req -x509 -newkey ed25519 -nodes -subj /CN=a -keyout key -out cert"
    words += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([require("openssl"), *words.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def secure(long_model, pem):
    given = {"ssl_certfile": pem / "cert", "ssl_keyfile": pem / "key", "served_model_name": '["a", "b"]'}
    given |= {"allowed_origins": "HTTPS://App.example:443/, http://localhost:5173", "auth_token": "k"}
    with serving(long_model, **given) as server:
        trust = ssl.create_default_context(cafile=pem / "cert")
        with httpx.Client(base_url=f"https://127.0.0.1:{server.port}", verify=trust, trust_env=False) as http:
            yield http


def test_every_name_is_listed_and_answered_by_the_first(secure):
    assert [card["id"] for card in secure.get("/v1/models", headers=TOKEN).json()["data"]] == ["a", "b"]
    reply = secure.post(CHAT, json={"model": "B", "messages": HELLO, "max_tokens": 1}, headers=TOKEN)
    assert reply.json()["model"] == "a"


def test_an_allowed_origin_may_read_preflights_streams_and_errors(secure):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-any"}
    preflight = secure.options(f"{CHAT}/", headers=ORIGIN | asks)
    assert (preflight.status_code, preflight.headers["Access-Control-Allow-Headers"]) == (
        200,
        "authorization,x-any",
    )
    body = {"messages": HELLO, "max_tokens": 1, "stream": True}
    replies = [secure.post(CHAT, json=body, headers=ORIGIN | token) for token in (TOKEN, {})]
    replies += [secure.post(CHAT, headers=ORIGIN | TOKEN), secure.get("/nothing", headers=ORIGIN)]
    assert [reply.status_code for reply in replies] == [200, 401, 400, 404]
    for reply in replies:
        assert reply.headers["Access-Control-Allow-Origin"] == ORIGIN["Origin"]
        assert "Retry-After" in reply.headers["Access-Control-Expose-Headers"]


def test_no_other_origin_may_and_none_by_default(secure, server):
    other = {"Origin": "https://app.example.org"}
    for reply in (secure.get("/health", headers=other), server.http.get("/health", headers=ORIGIN)):
        assert "Access-Control-Allow-Origin" not in reply.headers


def test_a_connection_that_never_starts_its_handshake_is_dropped(long_model, pem):
    given = {"ssl_certfile": pem / "cert", "ssl_keyfile": pem / "key", "receive_timeout_seconds": 0.2}
    with serving(long_model, **given) as server, connect(server) as client, suppress(ConnectionResetError):
        client.settimeout(40)  # asyncio's own limit is 60 s
        assert client.recv(1) == b""


@pytest.mark.parametrize("root", ["/models/qwen", "/llm"])
def test_under_a_root_path_routes_answer_with_the_prefix_and_without(long_model, root):
    with serving(long_model, root_path=f"{root}/") as server:
        for prefix in ("", root):
            assert server.http.post(f"{prefix}/llm", json={"messages": HELLO, "max_tokens": 1}).is_success
            assert "error" in server.http.post(prefix + CHAT, json={}).json()  # OpenAI's shape
            assert "<html" in server.http.get(f"{prefix}/").text
            assert f"'{root}/openapi.json'" in server.http.get(f"{prefix}/docs").text
            assert server.http.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": root}]


@pytest.mark.parametrize(("given", "advised"), [({}, True), ({"capacity": 8}, False)])
def test_max_num_seqs_alone_gets_a_line_that_names_capacity(long_model, caplog, given, advised):
    caplog.set_level("INFO", "app")
    with serving(long_model, max_num_seqs=128, **given) as server:
        assert server.http.get("/capacity").json()["capacity"] == given.get("capacity", 32)
    assert ("set CAPACITY" in caplog.text) == advised


def test_a_client_command_calls_a_certificate_error_one(secure, pem):
    def chat(*words, **env):
        command = [
            sys.executable,
            "-m",
            "app",
            "chat",
            "Hi",
            "--max-tokens",
            "1",
            "--url",
            str(secure.base_url),
        ]
        env = os.environ | {"VLLM_API_KEY": "k"} | env
        return subprocess.run([*command, *words], cwd=ROOT, env=env, capture_output=True, text=True).stderr

    for words in ((), ("--model", "a")):
        assert "is not trusted (self-signed certificate)" in chat(*words)
    assert "1 tokens" in chat(SSL_CERT_FILE=str(pem / "cert"))


def test_the_images_health_check_speaks_tls_too(secure):
    env = {"PORT": str(secure.base_url.port)}
    assert subprocess.run([sys.executable, ROOT / "docker/scripts/healthcheck.py"], env=env).returncode == 0


@pytest.mark.parametrize(("name", "message"), [("missing", "No such file"), ("cert", "matching key")])
def test_an_unusable_certificate_stops_the_start(pem, name, message):
    with pytest.raises(SettingsError, match=f"SSL_CERTFILE.*{message}"):
        make_server(None, Settings(ssl_certfile=pem / name))
