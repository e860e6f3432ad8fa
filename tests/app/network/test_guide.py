"""The commands in docs/livepeer.md, as far as they run without Docker or an orchestrator."""

import re
import subprocess

from app.env_file import read_env_file
from app.settings import Settings
from tests.e2e.worker import ROOT

GUIDE = (ROOT / "docs/livepeer.md").read_text()


def test_the_file_that_it_writes_makes_a_live_runner_on_loopback(tmp_path):
    script = "".join(re.findall(r"printf .*?> worker.env\n", GUIDE, re.DOTALL))
    subprocess.run(["sh", "-c", f"SECRET=hush\n{script}"], cwd=tmp_path, check=True)
    settings = Settings(
        **{name.lower(): value for name, value in read_env_file(tmp_path / "worker.env").items()}
    )
    assert settings.runner_url == f"http://{settings.host}:{settings.port}" == "http://127.0.0.1:8000"
    assert settings.orchestrator_secret.get_secret_value() == "hush"
    assert f'orchestrators="{settings.orchestrator_url}", app="llm/{settings.model_name}"' in GUIDE


def test_its_wait_for_the_model_fails_on_a_503():
    assert re.findall(r"curl (.*?) ?\S+/ready", GUIDE) == ["-f"]
