"""`llm-runner bench` and `llm-runner calibrate`. Slow imports wait until a command runs."""

import math
import random
from pathlib import Path
from typing import Annotated, Any

import typer

from app.bench.plan import plan_load
from app.bench.workload import Workload
from app.client import terminal
from app.client.errors import CommandError
from app.client.prompt_file import read_prompts
from app.client.records import Outcome, Run
from app.client.syntax import MAX_CONCURRENCY, parse_length, parse_parameter
from app.client.target import DEFAULT_TIMEOUT, DEFAULT_URL, Target


def _load(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Load (one mode a run)", **settings)


def _result(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Results")


def bench(
    url: Annotated[
        str | None, typer.Option(help=f"The server's root. Default: {DEFAULT_URL}", rich_help_panel="Server")
    ] = None,
    model: terminal.Model = None,
    endpoint: terminal.Route = None,
    auth_token: terminal.Token = None,
    timeout: terminal.Timeout = DEFAULT_TIMEOUT,
    concurrency_range: Annotated[
        str | None,
        _load("Steady levels; a list such as 1,2,4 too. Default: 1.", metavar="START[:END[:STEP]]"),
    ] = None,
    request_rate: Annotated[
        str | None, _load("Poisson arrivals, in requests a second; a list too.", metavar="START[:END[:STEP]]")
    ] = None,
    periodic_concurrency_range: Annotated[
        str | None, _load("A ramp: START requests, then STEP more each period.", metavar="START:END[:STEP]")
    ] = None,
    request_period: Annotated[int | None, _load("Responses between a ramp's launches. Default: 10.")] = None,
    request_count: Annotated[
        int | None, _load("Requests a level. Default: 4 a client, or 20 seconds' worth.", min=1, max=10**9)
    ] = None,
    duration: Annotated[float | None, _load("Seconds for which each level sends.")] = None,
    warmup_request_count: Annotated[int, _load("Unmeasured requests to send first.", min=0)] = 0,
    prompt_tokens: terminal.PromptTokens = "128",
    max_tokens: terminal.MaxTokens = "128",
    shared_prefix_tokens: terminal.SharedPrefix = 0,
    input_file: terminal.InputFile = None,
    request_parameter: terminal.Parameters = None,
    seed: terminal.Seed = None,
    label: Annotated[str, _result("This run's name. Default: the model's.")] = "",
    csv: Annotated[Path | None, _result("Write the statistics as CSV.")] = None,
    html: Annotated[Path | None, _result("Write a self-contained report with plots.")] = None,
    plot_dir: Annotated[Path | None, _result("Write each plot into this folder as a PNG file.")] = None,
    profile_export_file: Annotated[Path | None, _result("Write every request's timestamps as JSON.")] = None,
    compare: Annotated[
        list[Path] | None,
        _result("Overlay an export file. Repeatable. With no --url or mode, sends nothing."),
    ] = None,
) -> None:
    """Profile a streaming server that speaks /llm or OpenAI's API."""
    from app.bench.export import read_export
    from app.bench.outputs import Outputs
    from app.bench.profiling import profile

    with terminal.clean_exit():
        target = Target(DEFAULT_URL if url is None else url, endpoint, model, auth_token, timeout)
        workload = _workload(prompt_tokens, max_tokens, shared_prefix_tokens, input_file, request_parameter)
        plan = plan_load(
            workload,
            levels=concurrency_range,
            rates=request_rate,
            ramp=periodic_concurrency_range,
            period=request_period,
            count=request_count,
            seconds=duration,
        )
        outputs = Outputs(export=profile_export_file, csv=csv, html=html, plot_dir=plot_dir)
        exports = compare or []
        outputs.check(inputs=[*exports, input_file] if input_file else exports)
        earlier = [(read_export(path), path) for path in exports]
        asks_for_a_run = url or concurrency_range or request_rate or periodic_concurrency_range
        if earlier and not asks_for_a_run:
            outputs.deliver(_told_apart(earlier))
            return
        run = Run(terminal.printable(label), model="", endpoint="")
        try:
            profile(run, target, workload, plan, _seed(seed), warmup_request_count)
        finally:
            if run.records:
                outputs.deliver([*_told_apart(earlier, run.label), run])
        outcomes = {record.outcome for record in run.records}
        if Outcome.ERROR in outcomes or Outcome.COMPLETED not in outcomes:
            raise typer.Exit(1)


def calibrate(
    min_tokens_per_second: Annotated[float, typer.Option(help="The speed that every stream must keep.")],
    max_first_token_ms: Annotated[
        float | None, typer.Option(help="The longest wait for a first token.")
    ] = None,
    max_concurrency: Annotated[int, typer.Option(min=1, max=MAX_CONCURRENCY, help="Search no higher.")] = 512,
    url: terminal.Url = DEFAULT_URL,
    model: terminal.Model = None,
    endpoint: terminal.Route = None,
    auth_token: terminal.Token = None,
    timeout: terminal.Timeout = DEFAULT_TIMEOUT,
    prompt_tokens: terminal.PromptTokens = "64:192",
    max_tokens: terminal.MaxTokens = "64:192",
    shared_prefix_tokens: terminal.SharedPrefix = 0,
    input_file: terminal.InputFile = None,
    request_parameter: terminal.Parameters = None,
    seed: terminal.Seed = None,
) -> None:
    """Find the capacity at which a running worker keeps a speed, and print the settings to paste."""
    import asyncio

    from app.bench.calibration import Goal, calibrate_server

    with terminal.clean_exit():
        limits = {
            "--min-tokens-per-second": min_tokens_per_second,
            "--max-first-token-ms": max_first_token_ms,
        }
        for name, limit in limits.items():
            if limit is not None and not 0 < limit < math.inf:
                raise CommandError(f"{name} must be a number above 0, not {limit}")
        target = Target(url, endpoint, model, auth_token, timeout)
        parameters = ["ignore_eos:true:bool", *(request_parameter or ())]
        workload = _workload(prompt_tokens, max_tokens, shared_prefix_tokens, input_file, parameters)
        goal = Goal(min_tokens_per_second, max_first_token_ms)
        typer.echo(asyncio.run(calibrate_server(target, workload, goal, max_concurrency, _seed(seed))))


def _workload(
    prompt_tokens: str, max_tokens: str, shared: int, input_file: Path | None, parameters: list[str] | None
) -> Workload:
    return Workload(
        prompt_tokens=parse_length("--prompt-tokens", prompt_tokens),
        max_tokens=parse_length("--max-tokens", max_tokens),
        shared_prefix_tokens=shared,
        prompts=read_prompts(input_file) if input_file else (),
        parameters=dict(map(parse_parameter, parameters or ())),
    )


def _seed(given: int | None) -> int:
    return random.randrange(10**6) if given is None else given


def _told_apart(earlier: list[tuple[Run, Path]], *taken: str) -> list[Run]:
    """Runs of one model share a label, so those take their file's name."""
    labels = [*taken, *(run.label for run, _ in earlier)]
    for run, path in earlier:
        is_unique = labels.count(run.label) == 1
        run.label = terminal.printable(run.label if is_unique else str(path))
    return [run for run, _ in earlier]
