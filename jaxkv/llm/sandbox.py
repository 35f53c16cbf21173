"""Has transformers render chat templates in a process of its own, which bounds time and memory.

A template is a stranger's program. Jinja's sandbox keeps it from files, but not from `9 ** 9 ** 9`,
and no thread can be interrupted inside that. This file is also the other process's script, so it
imports nothing of jaxkv.
"""

import atexit
import contextlib
import faulthandler
import json
import os
import subprocess
import sys
import threading
import time
from typing import Any

MAX_SECONDS = 10
MAX_BYTES = 2**31
MAX_OUTPUT = 2**25  # Characters.

_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # Each of NumPy's would reserve some of those bytes.


class TemplateRefusal(ValueError):
    """The template raised an error, as it might not for another conversation."""


class Sandbox:
    """The rendering process. Threads take turns, and one that has ended is replaced."""

    _process: subprocess.Popen[bytes] | None

    def __init__(self) -> None:
        self._forget()
        atexit.register(self._stop)
        if sys.platform != "win32":  # A fork must not read its parent's answers.
            os.register_at_fork(after_in_child=self._forget)

    def start(self) -> subprocess.Popen[bytes]:
        """Returns at once. The process then takes a second or two to import transformers."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                path = os.pathsep.join(map(str, sys.path))
                self._process = subprocess.Popen(
                    [sys.executable, "-P", __file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | _ONE_THREAD | {"PYTHONPATH": path},
                    start_new_session=True,  # Ctrl-C is for the caller to handle.
                )
            return self._process

    def render(self, source: str, messages: list[Any], arguments: dict[str, Any]) -> str:
        """The template's text for a conversation. All arguments are JSON values.

        Raises:
          SyntaxError: The template is not valid Jinja.
          ValueError: It passed a limit, or, as a `TemplateRefusal`, raised an error.
        """
        request = json.dumps([MAX_SECONDS, source, messages, arguments]).encode()
        outcome, text = self._ask(request)
        if outcome == "text":
            return text
        errors = {"syntax": SyntaxError, "refusal": TemplateRefusal, "limit": ValueError}
        raise errors[outcome](text)

    def _ask(self, request: bytes) -> list[str]:
        with self._lock:
            process, began = self.start(), time.monotonic()
            assert process.stdin and process.stdout
            try:
                with contextlib.suppress(BrokenPipeError):  # Then there is no answer either.
                    process.stdin.write(request + b"\n")
                    process.stdin.flush()
                if answer := process.stdout.readline():
                    return json.loads(answer)
                if time.monotonic() - began >= MAX_SECONDS:
                    raise ValueError(f"the chat template must end within {MAX_SECONDS} seconds")
                raise ChildProcessError(
                    f"the process that renders chat templates, {sys.executable} -P {__file__}, "
                    f"ended with the code {process.wait()}"
                )
            except BaseException:  # After Ctrl-C too, or the next caller would get this answer.
                self._stop()
                raise

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.communicate()

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._process = None


def _serve() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # It is slow to import, and not needed.
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    if sys.platform == "linux":
        import resource

        limit = resource.getrlimit(resource.RLIMIT_AS)[1]
        if not 0 < limit < MAX_BYTES:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, limit))

    for line in sys.stdin.buffer:
        seconds, source, messages, arguments = json.loads(line)
        # Its watchdog needs no GIL, and ends this process even if the caller is gone.
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            text = render_jinja_template([messages], chat_template=source, **arguments)[0][0]
            answer = "text", text
            if len(text) > MAX_OUTPUT:
                answer = "limit", f"the chat template must write at most {MAX_OUTPUT:,} characters"
        except TemplateSyntaxError as error:
            cause = f"line {error.lineno} of the chat template is not valid Jinja: {error.message}"
            answer = "syntax", cause
        except MemoryError:
            answer = "limit", f"the chat template must use at most {MAX_BYTES >> 30} GiB of memory"
        except Exception as error:  # A template can fail in any way.
            answer = "refusal", f"the chat template refused the conversation: {error!s:.1000}"
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)
        text = ""  # It would count against the next template's memory.


if __name__ == "__main__":
    _serve()
