"""The `llm-runner` command."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Annotated, Any

import typer

import runner
from app.batch.command import batch
from app.bench.commands import bench, calibrate
from app.client.chat import chat
from app.flags import NEEDLESS_FLAGS, AlsoVllm, short_errors, with_flags
from app.settings import EngineSettings, ModelSettings, Settings, load_settings

Model = Annotated[str | None, typer.Argument(help="A hub id or a folder; the same as MODEL_ID.")]
SelfTest = Annotated[
    bool, typer.Option("--self-test", help="Also run each fast path against its reference, and time it.")
]

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _settings(model: str | None, flags: dict[str, Any]) -> Settings:
    if model:
        flags = flags | {"model_id": model}
    return load_settings(**flags)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"llm-runner {version('llm-runner')}")
        raise typer.Exit


def _print_findings(findings: Iterable[Any], width: int) -> int:
    """Returns the number of failures."""
    failures = 0
    for finding in findings:
        mark = typer.style("ok  ", fg="green") if finding.ok else typer.style("FAIL", fg="red")
        typer.echo(f"{mark}  {finding.name:<{width}}  {finding.detail}")
        failures += not finding.ok
    return failures


@cli.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """Serve a language model to many clients at once, and measure what a machine can take."""


@cli.command(cls=AlsoVllm)
@with_flags(*reversed(Settings.__bases__))
def serve(context: typer.Context, model: Model = None, **flags: Any) -> None:
    """Serve a model over HTTP. Each option is also a variable: --max-model-len is MAX_MODEL_LEN.

    The flags of `vllm serve` are understood too.
    """
    from app import server  # FastAPI is slow to import, and no other command needs it

    with short_errors():
        server.serve(_settings(model, flags), context.meta[NEEDLESS_FLAGS])


@cli.command(cls=AlsoVllm)
@with_flags(ModelSettings, EngineSettings)
def check(model: Model = None, self_test: SelfTest = False, **flags: Any) -> None:
    """Check torch, CUDA, each device and bitsandbytes, and whether a named model fits."""
    with short_errors():
        settings = _settings(model, flags)
        named = settings.model_id if "model_id" in settings.model_fields_set else None
        if self_test:  # Its findings come one by one, over minutes, so their names cannot be lined up.
            failures = _print_findings(runner.run_self_test(named, **settings.load_options()), width=0)
        else:
            findings = runner.check_machine(named, **settings.load_options())
            failures = _print_findings(findings, width=max(len(finding.name) for finding in findings))
    if failures:
        if self_test:
            typer.echo(f"{failures} failed. To report that, copy all of the above into the ticket.")
        raise typer.Exit(1)


@cli.command(cls=AlsoVllm)
@with_flags(ModelSettings)
def download(model: Model = None, **flags: Any) -> None:
    """Fetch the files that serving a model needs, and print their folder."""
    with short_errors():
        settings = _settings(model, flags)
        folder = runner.download_model(
            settings.model_id,
            model_dir=settings.model_dir,
            revision=settings.revision,
            trust_remote_code=settings.trust_remote_code,
            lora_modules=settings.lora_modules,
        )
    typer.echo(folder)


cli.command(cls=AlsoVllm)(batch)
for _command in (bench, calibrate, chat):
    cli.command()(_command)


def main() -> None:
    cli(prog_name="llm-runner")
