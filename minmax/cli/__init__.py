"""The `minmax` command: its entry point, and the exit status of each kind of failure."""

import os
import signal
import sys
from collections.abc import Sequence

from minmax.cli.parser import parse_arguments
from minmax.errors import BAD_INPUT, UserError


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in `argv`, by default the process's arguments, and return the exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that workers and Slurm jobs are cleaned up
    try:
        args = parse_arguments(list(sys.argv[1:] if argv is None else argv))
        exit_status = args.handler(args)
        sys.stdout.flush()
        return exit_status
    except UserError as error:
        print(f"minmax: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("\nminmax: interrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `minmax claims | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 128 + signal.SIGPIPE
