"""What every verb does around its work: flags, help, logging and one-line errors."""

import logging
import os
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, NoReturn

import msgspec

from whiffletree.proxy.errors import InfrastructureError, InputError, Stopped
from whiffletree.tools import flags
from whiffletree.tools.display import Notices

type JsonFlag = Annotated[bool, msgspec.Meta(description="Print only JSON on standard output.")]


def run_script[T: msgspec.Struct](
    kind: type[T], work: Callable[[T], None], argv: Sequence[str], others: Collection[str] = ()
) -> None:
    """Exits with 2 for bad input, 1 for a failure of the machine, 130 on Ctrl-C, 143 on SIGTERM."""
    # We use only transformers' tokenizers, so its advice to install PyTorch would mislead.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    log = logging.getLogger("whiffletree")
    log.handlers, log.propagate = [Notices()], False
    log.setLevel(logging.INFO)
    try:
        if "--help" in argv or "-h" in argv:
            print(f"{work.__doc__}\n\n{flags.usage(kind)}")
        else:
            work(flags.parse(kind, argv, others))
        sys.stdout.flush()  # here, where a closed pipe is handled
    except InputError as error:
        _fail(error, 2)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (InfrastructureError, OSError) as error:
        _fail(error, 1)
    except Stopped as stop:
        if isinstance(stop, KeyboardInterrupt):
            _fail("interrupted; the same command goes on from here", 130)
        _fail("stopped by SIGTERM; the same command goes on from here", 143)
    except KeyboardInterrupt:
        _fail("interrupted", 130)


def _fail(cause: object, status: int) -> NoReturn:
    print("error:", " ".join(str(cause).split()), file=sys.stderr)
    sys.exit(status)
