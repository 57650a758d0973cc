"""`samestep launch`."""

from typing import Annotated

import typer


def register(app: typer.Typer) -> None:
    app.command(context_settings={"allow_interspersed_args": False})(launch)


def launch(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- COMMAND...",
            help="The command that every worker runs, with its arguments.",
            show_default=False,
        ),
    ],
    workers: Annotated[
        int,
        typer.Option(
            help="The number of worker processes to start on this host. They share its GPUs evenly."
        ),
    ],
    max_restarts: Annotated[
        int, typer.Option(min=0, help="How many times to restart all the workers after one fails.")
    ] = 0,
    hosts: Annotated[
        str | None,
        typer.Option(
            help="All the hosts of the job, as a,b or a:PORT,b:PORT. Give each the same list.",
            show_default="this host only",
        ),
    ] = None,
    rank: Annotated[
        int | None,
        typer.Option(
            help="This host's position in --hosts, counted from 0.",
            show_default="none; --hosts needs it",
        ),
    ] = None,
    gpus: Annotated[
        str | None,
        typer.Option(
            help="The GPUs of this host to share among its workers, as in 2,3.",
            show_default="all that other processes have not largely filled",
        ),
    ] = None,
) -> None:
    """Run a command as several workers of one job."""
    from samestep.cluster.gpus import choose
    from samestep.launch import launcher
    from samestep.launch.roster import Roster

    choose(gpus)
    raise typer.Exit(
        launcher.launch(command, Roster.from_options(workers, hosts, rank), max_restarts)
    )
