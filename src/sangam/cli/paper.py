"""`sangam paper`."""

from importlib.util import find_spec
from pathlib import Path

import click

from sangam.cli.simulate import jobs_option
from sangam.core.errors import ConfigError


@click.command()
@click.option(
    "--output",
    "-o",
    type=click.Path(file_okay=False, path_type=Path),
    default="paper",
    show_default=True,
    help="The folder for the figures, claims.md and runs.json. Runs that it already holds are kept.",
)
@click.option("--profile", metavar="h100|paper|FILE", default="paper", show_default=True, help="The engine.")
@click.option(
    "--requests", type=click.IntRange(1, 10**6), default=4000, show_default=True, help="Of each run."
)
@click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="Seeds the passes a block."
)
@jobs_option
def paper(output: Path, profile: str, requests: int, seed: int, jobs: int | None) -> None:
    """Simulate the paper's Figures 5 and 8 to 12, and test its claims."""
    if find_spec("matplotlib") is None:
        raise ConfigError(
            "the figures need matplotlib, which is in Sangam's plot extra: pip install matplotlib"
        )

    from sangam.bench.progress import to_stderr
    from sangam.sim.paper.claims import judge, table
    from sangam.sim.paper.drawing import draw
    from sangam.sim.paper.figures import FIGURES
    from sangam.sim.paper.runs import Experiment, run_points
    from sangam.sim.pool import Pool

    experiment = Experiment(profile, requests, seed)
    points = [point for figure in FIGURES.values() for point in figure.points()]
    try:
        with Pool(jobs) as pool:
            runs = run_points(experiment, points, output / "runs.json", pool, to_stderr)
        claims = table(judge(runs))
        (output / "claims.md").write_text(claims + "\n", encoding="utf-8")
        for number, figure in FIGURES.items():
            draw(figure, f"Figure {number}, simulated: {figure.title}", runs, output / f"figure-{number}.png")
    except OSError as error:
        raise ConfigError(f"cannot write to --output {str(output)!r}: {error.strerror}") from None
    click.echo(claims)
    to_stderr(f"Wrote the figures and this table to {output}")
