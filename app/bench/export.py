"""The export file: perf_analyzer's layout, with the few more fields needed to read a run back."""

import json
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, Json, ValidationError

from app.client.errors import CommandError
from app.client.records import Body, Experiment, Mode, Outcome, Record, Run
from app.client.target import Endpoint

VERSION = "1"

_Whole = Annotated[int, Field(ge=0, lt=2**63)]


class _Inputs(BaseModel):
    payload: Json[Body]


class _Output(BaseModel):
    response: str


class _Request(BaseModel):
    timestamp: _Whole
    request_inputs: _Inputs
    response_timestamps: list[_Whole]
    response_outputs: list[_Output]
    end_timestamp: _Whole
    outcome: Outcome
    detail: str
    prompt_tokens: _Whole | None
    completion_tokens: _Whole | None


class _Level(BaseModel):
    mode: Mode
    value: float


class _Experiment(BaseModel):
    experiment: _Level
    requests: list[_Request]
    window_boundaries: list[_Whole] = Field(min_length=2)


class _File(BaseModel):
    experiments: list[_Experiment]
    endpoint: str
    model: str
    label: str


def export_text(run: Run) -> str:
    experiments = [
        {
            "experiment": {"mode": experiment.mode, "value": experiment.value},
            "requests": [_write_request(record) for record in experiment.records],
            "window_boundaries": experiment.boundaries,
        }
        for experiment in run.experiments
    ]
    return json.dumps(
        {
            "experiments": experiments,
            "version": VERSION,
            "service_kind": "livepeer" if run.endpoint == Endpoint.LLM.path else "openai",
            "endpoint": run.endpoint,
            "model": run.model,
            "label": run.label,
        }
    )


def read_export(path: Path) -> Run:
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is not an export file: {error}") from None
    version = fields.get("version") if isinstance(fields, dict) else None
    if version != VERSION:
        raise CommandError(
            f"{path} has format version {version!r:.40}; this llm-runner reads version {VERSION!r}, "
            "as written by its --profile-export-file"
        )
    try:
        file = _File.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise CommandError(f"{path} is damaged at {place}: {first['msg']}") from None
    experiments = [
        Experiment(
            each.experiment.mode,
            each.experiment.value,
            [_read_request(request) for request in each.requests],
            each.window_boundaries,
        )
        for each in file.experiments
    ]
    run = Run(file.label, file.model, file.endpoint, experiments)
    if not run.records:
        raise CommandError(f"{path} holds no requests")
    return run


def _write_request(record: Record) -> dict[str, object]:
    return {
        "timestamp": record.sent,
        "request_inputs": {"payload": json.dumps(record.body)},
        "response_timestamps": record.response_times,
        "response_outputs": [{"response": f"data: {data}"} for data in record.responses],
        "end_timestamp": record.ended,
        "outcome": record.outcome,
        "detail": record.detail,
        "prompt_tokens": record.prompt_tokens,
        "completion_tokens": record.completion_tokens,
    }


def _read_request(request: _Request) -> Record:
    return Record(
        body=request.request_inputs.payload,
        sent=request.timestamp,
        ended=request.end_timestamp,
        response_times=request.response_timestamps,
        responses=[output.response.removeprefix("data: ") for output in request.response_outputs],
        outcome=request.outcome,
        detail=request.detail,
        prompt_tokens=request.prompt_tokens,
        completion_tokens=request.completion_tokens,
    )
