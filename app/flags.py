"""Settings as the flags of a command."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from pydantic_settings import BaseSettings
from typer.core import TyperCommand, TyperOption

import runner
from app.settings import SettingsError
from app.vllm_flags import translate

Command = Callable[..., None]

NEEDLESS_FLAGS = "needless_flags"  # their key in a context's `meta`
_MOST_USED = (
    "model_id",
    "served_model_name",
    "host",
    "port",
    "auth_token",
    "capacity",
    "min_tokens_per_second",
    "max_model_len",
    "quantization",
    "gpu_memory_utilization",
)


class AlsoVllm(TyperCommand):
    """A command that also reads vLLM's flags."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, TyperOption)]
        takes_value = {flag: not option.is_flag for option in options for flag in option.opts}
        translation = translate(args, takes_value)
        if translation.refused and "--help" not in args:
            lines = "".join(f"\n  {line}" for line in dict.fromkeys(translation.refused))
            with short_errors():
                raise SettingsError(f"`llm-runner {self.name}` cannot honour these:{lines}")
        ctx.meta[NEEDLESS_FLAGS] = translation.needless
        return super().parse_args(ctx, translation.words)


def with_flags(*groups: type[BaseSettings]) -> Callable[[Command], Command]:
    """Give a command's `**flags` an option for each setting in `groups`."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        group_of = {name: group for group in groups for name in group.model_fields}
        names = [name for name in _MOST_USED if name in group_of]
        names += [name for name in group_of if name not in _MOST_USED]
        flags = [_flag(group_of[name], name) for name in names]
        command.__signature__ = signature.replace(parameters=own + flags)  # type: ignore[attr-defined]
        return command

    return decorate


def _flag(group: type[BaseSettings], name: str) -> inspect.Parameter:
    """Values stay text, so that `Settings` reads a flag exactly as it reads a variable."""
    field = group.model_fields[name]
    is_switch = field.annotation is bool
    shows_default = not is_switch and field.default not in (None, (), "")
    option = typer.Option(
        f"--{name.replace('_', '-')}",
        help=f"{field.description} Default: {field.default}" if shows_default else field.description,
        rich_help_panel="Most used settings" if name in _MOST_USED else group.__doc__,
        show_default=False,
        metavar=None if is_switch else "VALUE",
    )
    annotation = Annotated[bool | None, option] if is_switch else Annotated[str | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


@contextmanager
def short_errors() -> Iterator[None]:
    """End with one line and an exit status in place of a traceback."""
    try:
        yield
    except (SettingsError, runner.ModelLoadError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, SettingsError) else 1) from None
