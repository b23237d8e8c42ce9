"""The program that renders chat templates, as transformers does. It imports nothing of Nybble.

Jinja's sandbox keeps a template from Python, but not from looping or filling the memory. Only a
process's limits do that. Each line of input is a job in JSON, and each line of output its result.
"""

import datetime
import functools
import json
import resource
import signal
import sys
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

MOST_BYTES = 1 << 30
MOST_CHARACTERS = 1 << 25


class Generation(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML, and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(maxsize=8)
def compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(source)


def result_of(source: str, variables: dict[str, Any]) -> dict[str, str]:
    try:
        text = compiled(source).render(variables)
    except MemoryError:
        return {"error": "it needs more than 1 GiB of memory"}
    except Exception as error:
        return {"error": str(error)[:1000]}
    if len(text) > MOST_CHARACTERS:
        return {"error": f"it gives more than {MOST_CHARACTERS} characters"}
    return {"text": text}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    if ceiling == resource.RLIM_INFINITY or ceiling > MOST_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It ends the process, even inside C code.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        source, variables, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        print(json.dumps(result_of(source, variables)), flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()
