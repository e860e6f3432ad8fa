"""`llm-runner batch`. Slow imports wait until it runs."""

import dataclasses
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from app.client import terminal
from app.client.errors import CommandError
from app.client.prompt_file import read_entries
from app.client.syntax import MAX_CONCURRENCY, parse_parameter
from app.client.target import DEFAULT_URL, Target
from app.flags import short_errors, with_flags
from app.settings import EngineSettings, ModelSettings, load_settings


def _option(panel: str, text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **settings)


@with_flags(ModelSettings, EngineSettings)
def batch(
    source: Annotated[Path, typer.Argument(metavar="IN", help="Prompts, or OpenAI batch requests.")],
    output: Annotated[
        Path, typer.Argument(metavar="OUT", help="The results. If it exists, the run resumes.")
    ],
    url: Annotated[str | None, _option("Server", f"A running worker. Default: {DEFAULT_URL}")] = None,
    model: Annotated[
        str | None, _option("Server", "A model to start; with --url, the name to ask for in every row.")
    ] = None,
    auth_token: terminal.Token = None,
    concurrency: Annotated[
        int | None,
        _option("Server", "Rows in flight. Default: the worker's capacity.", min=1, max=MAX_CONCURRENCY),
    ] = None,
    timeout: Annotated[float, _option("Server", "Seconds after which a row fails.")] = 3600,
    system: Annotated[str | None, _option("Requests", "The system message, for prompts with none.")] = None,
    max_tokens: Annotated[int | None, _option("Requests", "For rows that give none.", min=1)] = None,
    temperature: Annotated[float | None, _option("Requests", "For rows that give none.", min=0)] = None,
    request_parameter: terminal.Parameters = None,
    **flags: Any,
) -> None:
    """Run a file of requests on a worker, or on a model started for it. Run it again to resume."""
    import asyncio

    from app.batch.progress import BatchProgress
    from app.batch.results import open_results
    from app.batch.rows import Row, RowOptions
    from app.batch.sender import Sender
    from app.client.session import connect

    def rows_left() -> Iterator[Row]:
        rows = (Row(number, entry) for number, entry in enumerate(read_entries(source), 1))
        return (row for row in rows if not results.has(row))

    async def send(target: Target) -> None:
        async with connect(target) as client:
            starts_adapters = bool(flags and load_settings(**flags).lora_modules)  # which rows choose among
            forced_model = client.model if (model or flags) and not starts_adapters else None
            sender = Sender(client, dataclasses.replace(options, model=forced_model), progress.note)
            await sender.run(rows_left(), concurrency, progress.keep)

    with terminal.clean_exit(), short_errors():
        flags = _model_flags(url, model, flags)
        target = Target(DEFAULT_URL if url is None else url, model=model, token=auth_token, timeout=timeout)
        defaults = {"max_tokens": max_tokens, "temperature": temperature}
        options = RowOptions(
            system=system,
            defaults={name: value for name, value in defaults.items() if value is not None},
            overrides=dict(map(parse_parameter, request_parameter or ())),
        )
        if source.exists() and not source.is_file():
            raise CommandError(f"{source} must be a plain file, since a run resumes from it")
        total = sum(1 for _ in read_entries(source))
        if output.exists() and output.samefile(source):
            raise CommandError(f"{output} is the input; choose another file for the results")
        with open_results(output) as results:
            results.check_count(total)
            progress = BatchProgress(results, total)
            # Every earlier result is compared with its row before anything is sent.
            left = sum(1 for _ in rows_left()) if results.done else total
            if left < total:
                progress.note(f"Resuming: {total - left:,} of {total:,} rows are already in {output}")
            if left:
                with _worker(target, flags, concurrency) as target, progress:
                    asyncio.run(send(target))
            results.put_in_order()
        progress.note(f"{progress.summary}. The results are in {output}")
        if results.failed:
            raise typer.Exit(1)


def _model_flags(url: str | None, model: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    """The settings of the model to start; none when a running worker is to be used."""
    given = {name: value for name, value in flags.items() if value is not None}
    if url is None and (model or "model_id" in given):
        if model:
            given["model_id"] = model
        return given
    if given:
        flag = next(iter(given)).replace("_", "-")
        raise CommandError(f"--{flag} is for a model that this command starts; give --model and no --url")
    return {}


@contextmanager
def _worker(target: Target, flags: dict[str, Any], concurrency: int | None) -> Iterator[Target]:
    if not flags:
        yield target
        return
    from app.server import private_worker

    settings = load_settings(**flags)
    token = secrets.token_urlsafe()
    with private_worker(settings, token, concurrency or settings.max_num_seqs) as url:
        yield Target(url, token=token, timeout=target.timeout)
