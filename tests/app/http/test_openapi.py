from dev import generate_openapi
from dev.checks.fuzz import fuzz
from tests.app.server import serving


def test_openapi_file_is_up_to_date():
    written = generate_openapi.TARGET.read_text(encoding="utf-8")
    assert written == generate_openapi.render(), "run: python dev/generate_openapi.py"


def test_generated_requests_get_no_server_error_and_replies_that_match_the_schema(long_model, tmp_path):
    settings = {"admin_token": "boss", "slot_save_path": tmp_path, "max_model_len": 96, "capacity": 4}
    with serving(long_model, **settings) as server:
        assert fuzz(server.url, token="boss", examples=15, seed=1, phases="examples,fuzzing") == 0
        assert server.worker.ready
