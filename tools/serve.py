"""`whiffletree serve`"""

import asyncio
import os
import sys
from collections.abc import Sequence

from whiffletree.engine.config import ServeConfig, TrainConfig
from whiffletree.proxy.recorder import SamplingConfig
from whiffletree.tools.display import notice
from whiffletree.tools.flags import flag_names
from whiffletree.tools.script import run_script


def _serve(settings: ServeConfig) -> None:
    """Serves the capture proxy to any client. WHIFFLETREE_TOKEN sets the control routes' token."""
    from whiffletree.engine.jobs.serve import serve

    given = os.environ.get("WHIFFLETREE_TOKEN")

    def on_ready(url: str, token: str | None, sampling: SamplingConfig) -> None:
        if token and not given:
            print(f"Control token: {token}")
        notice(
            f"Sampling at --temperature={sampling.temperature:g}, whatever a client asks for, with "
            f"--max_context={sampling.max_context} and "
            f"--max_reply_tokens={sampling.max_reply_tokens}"
        )
        print(f"Listening on {url}", flush=True)

    asyncio.run(serve(settings, given, on_ready))


def main(argv: Sequence[str]) -> None:
    run_script(
        ServeConfig, _serve, argv, flag_names(TrainConfig) - flag_names(ServeConfig) | {"run_dir"}
    )


if __name__ == "__main__":
    main(sys.argv[1:])
