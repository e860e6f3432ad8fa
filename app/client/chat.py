"""`llm-runner chat`: talk to a running worker from the terminal, and see its speed."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from app.client import terminal
from app.client.errors import CommandError
from app.client.events import Event
from app.client.images import image_part, user_message
from app.client.records import Body, Outcome, Record
from app.client.syntax import parse_parameter
from app.client.target import DEFAULT_TIMEOUT, DEFAULT_URL, Endpoint, Target


def chat(
    message: Annotated[
        str | None, typer.Argument(help="Answer this and exit. Default: a conversation.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 512,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.7,
    url: terminal.Url = DEFAULT_URL,
    model: terminal.Model = None,
    endpoint: terminal.Route = None,
    auth_token: terminal.Token = None,
    timeout: terminal.Timeout = DEFAULT_TIMEOUT,
    request_parameter: terminal.Parameters = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="A picture to send with the first message. Repeatable.")
    ] = None,
) -> None:
    """Talk to a running worker. Ctrl-C stops a reply, /reset forgets the conversation, /exit leaves."""
    with terminal.clean_exit():
        target = Target(url, endpoint, model, auth_token, timeout)
        settings: Body = {"max_tokens": max_tokens, "temperature": temperature}
        settings.update(map(parse_parameter, request_parameter or ()))
        if image and endpoint is Endpoint.COMPLETIONS:
            raise CommandError("--endpoint completions takes only text; leave it out to send --image")
        images = [image_part(path) for path in image or ()]
        opening = [{"role": "system", "content": system}] if system else []
        history = opening
        interactive = message is None and sys.stdin.isatty()
        lines = _lines(interactive) if message is None else [message]
        for line in lines:
            if line == "/reset":
                history, images = opening, []
                continue
            asked = [*history, user_message(line, images)]
            try:
                reply = _ask(target, {"messages": asked, **settings})
            except (CommandError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                _note(f"{str(error) or 'Stopped'}. That message is left out of the conversation.")
                if images:
                    _note("The images go with the next one, unless you /reset.")
            else:
                history = [*asked, {"role": "assistant", "content": reply}]
                images = []


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        _note("Ctrl-C stops a reply, /reset forgets the conversation, /exit or Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            line = input("> " if interactive else "").strip()
            if line == "/exit":
                return
            if line:
                yield line


def _ask(target: Target, body: Body) -> str:
    """Print the reply as it arrives, and return it."""
    import asyncio

    from app.client.session import connect

    pieces: list[str] = []

    def show(event: Event) -> None:
        pieces.append(event.text)
        if event.reasoning:
            typer.secho(terminal.printable(event.reasoning), nl=False, err=True, dim=True)
        typer.echo(terminal.printable(event.text), nl=False)

    async def send() -> Record:
        async with connect(target) as client:
            return await client.send(client.begin(body), show)

    try:
        record = asyncio.run(send())
    finally:
        if pieces:
            typer.echo()
    if record.outcome is not Outcome.COMPLETED:
        raise CommandError(record.detail)
    _note(_speed(record))
    return "".join(pieces)


def _speed(record: Record) -> str:
    figures = (
        (record.completion_tokens, "{} tokens"),
        (record.tokens_per_second, "{:.1f} tokens/s"),
        (record.first_token_ms, "first token in {:.0f} ms"),
    )
    known = [form.format(value) for value, form in figures if value is not None]
    return f"[{', '.join(known)}]"


def _note(text: str) -> None:
    typer.secho(terminal.printable(text), err=True, dim=True)
