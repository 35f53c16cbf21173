"""The `jaxkv` command. Each subcommand is a module with `add_parser(subparsers)`."""

import argparse
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax

from jaxkv import CacheError
from jaxkv.cli import chat, demo, doctor, generate, replay
from jaxkv.cli.printing import complain

_COMMANDS = (demo, generate, chat, replay, doctor)
_NOTES = """\
Every command has --help. The exit code is 2 for a bad command line, 1 for any other error, 130
after Ctrl-C, 143 after SIGTERM, and 141 if the reader of the output has left.

Compiled programs are kept in $XDG_CACHE_HOME/jaxkv, by default ~/.cache/jaxkv, which is safe to
delete. JAX_COMPILATION_CACHE_DIR moves them, and JAX_ENABLE_COMPILATION_CACHE=false keeps none."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit code.

    With `argv` it is a guest in another program, and leaves that process's settings alone.
    """
    parser = _Parser(prog="jaxkv", description="The paged KV cache for JAX.", epilog=_NOTES)
    parser.set_defaults(platform=None)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(subparsers)
    words = sys.argv[1:] if argv is None else list(argv)
    arguments = parser.parse_args(words or ["--help"])
    if sys.stdout is None:  # Python would drop all that is printed.
        complain("standard output is closed. To discard it, redirect it to /dev/null")
        return 1
    if argv is None:
        _set_up_process(arguments.platform)
    try:
        code = arguments.run(arguments) or 0
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return 1
    except (ValueError, ImportError, CacheError) as error:
        complain(str(error))
        return 1
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        complain(f"out of memory: ask for a smaller model, pool or batch ({error!s:.200})")
        return 1


class _Paragraphs(argparse.HelpFormatter):
    """Wraps each paragraph of a description or an epilog by itself."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        fill = super()._fill_text
        return "\n\n".join(fill(paragraph, width, indent) for paragraph in text.split("\n\n"))


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, formatter_class=_Paragraphs)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _set_up_process(platform: str | None) -> None:
    if platform and not jax.config.values["jax_platforms"]:
        jax.config.update("jax_platforms", platform)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Results and `--cache` are saved.
    warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
    warnings.filterwarnings("always", ".*NaN", UserWarning)  # In a chat, for each reply.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    _keep_compiled_programs()


def _keep_compiled_programs() -> None:
    """Turns on JAX's compilation cache, unless the user has set it up or has no home to put it."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxkv")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # What it holds gets executed.
    except (OSError, RuntimeError):
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
