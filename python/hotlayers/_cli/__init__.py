"""The `hotlayers` command."""

import argparse
import sys
from collections.abc import Sequence

from hotlayers._cli import bench, demo, info


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hotlayers", description="Fast CUDA layers.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"demo": demo, "bench": bench, "info": info}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (ValueError, OSError) as error:
        print(f"hotlayers: {error}", file=sys.stderr)
        return 1
    return 0
