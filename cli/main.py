"""The `znn` command."""

import functools
import io
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from ..datasets.stores.url import public
from ..engine.errors import InputError
from .bench import bench
from .demo import demo
from .display import show_error
from .eval import eval as eval_
from .export import export
from .gradcheck import gradcheck
from .infer import infer
from .info import info
from .measure import measure
from .segment import segment
from .show import show
from .train import train


class _Overview(TyperGroup):
    """Lists the commands as plain text. Loading Rich to draw boxes round them would nearly double the time."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        options = [(", ".join(each.opts), getattr(each, "help", "")) for each in self.get_params(ctx)]
        commands = [(name, (command.help or "").split("\n\n")[0]) for name, command in self.commands.items()]
        for title, rows in ("Options", options), ("Commands", commands):
            with formatter.section(title):
                formatter.write_dl(rows)
        print(formatter.getvalue())  # Typer expects help to print itself, as Rich's does.
        formatter.buffer.clear()


app = typer.Typer(
    cls=_Overview,
    help="Train and run 3D convolutional networks on CPUs.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["--help", "-h"]},
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"znn {version('znn')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _without_secret(word: str) -> str:
    """Take the password or signature out of a URL, which still opens, so that not even the parser can show it."""
    flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    return flag + equals + public(value)


class _Command(TyperCommand):
    """Refuses a second value for an option that takes one. The parser would keep the last and say nothing."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            args = [_without_secret(word) for word in args]
        except InputError as error:
            ctx.fail(str(error))
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            is_switch = getattr(option, "is_flag", False) and not option.secondary_opts
            if count > 1 and not option.multiple and not is_switch:
                names = " or ".join([*option.opts, *option.secondary_opts])
                ctx.fail(f"{names} is given {count} times, but takes one value. Give it once.")
        return super().parse_args(ctx, args)


def _reported(command: Callable[..., None]) -> Callable[..., None]:
    """Show a command's progress, and turn a user's mistake into a message and exit status 1."""

    @functools.wraps(command)
    def run(*args: Any, **options: Any) -> None:
        from .reporting import reporting

        try:
            with reporting():
                command(*args, **options)
        except BrokenPipeError:  # As under `| head`. Typer ends quietly.
            raise
        except (InputError, OSError) as error:
            show_error(str(error))
            raise typer.Exit(1) from None

    return run


for _command in (demo, train, infer, segment, eval_, measure, show, info, export, gradcheck, bench):
    app.command(cls=_Command)(_reported(_command))


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Idle BLAS threads spin on the cores that the kernels need.
    os.environ["MPLBACKEND"] = "agg"  # A notebook passes on its own, which matplotlib may be unable to load here.
    for stream in sys.stdout, sys.stderr:  # Windows writes files and pipes in a code page that lacks most characters.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if sys.platform == "win32" else None, errors="backslashreplace")
    app(windows_expand_args=False)  # On Windows, Typer would expand even a quoted `*`. The commands expand their own.
