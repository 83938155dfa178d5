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
    "--seed",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    help="Seeds the passes a block, the requests' order and their arrivals.",
)
@click.option(
    "--swing",
    type=float,
    metavar="SHARE",
    default=0.67,
    show_default=True,
    help="ShareGPT runs a second time, with a rate that rises and falls by this share. An assumption.",
)
@jobs_option
def paper(output: Path, profile: str, requests: int, seed: int, swing: float, jobs: int | None) -> None:
    """Simulate the paper's Figures 5 and 8 to 12, and test its claims."""
    if find_spec("matplotlib") is None:
        raise ConfigError(
            "the figures need matplotlib, which is in Sangam's plot extra: pip install matplotlib"
        )

    from sangam.bench.progress import to_stderr
    from sangam.sim.paper.claims import count, judge, table
    from sangam.sim.paper.drawing import draw
    from sangam.sim.paper.figures import FIGURES
    from sangam.sim.paper.runs import Experiment, run_points
    from sangam.sim.pool import Pool

    steady, swinging = (Experiment(profile, requests, seed, share) for share in (None, swing))
    swinging.load("sharegpt")  # a bad --swing is refused before the long runs
    points = [point for figure in FIGURES.values() for point in figure.points()]
    chat = [point for point in points if point.pair.is_chat]
    try:
        with Pool(jobs) as pool:
            runs = run_points(steady, points, output / "runs.json", pool, to_stderr)
            to_stderr(f"ShareGPT again, with a swing of {swing:g}")
            swung = runs | run_points(swinging, chat, output / "runs.json", pool, to_stderr)
        claims = judge(runs), judge(swung)
        text = table(*claims)
        (output / "claims.md").write_text(text + "\n", encoding="utf-8")
        for number, figure in FIGURES.items():
            caption = f"Figure {number}, simulated: {figure.title}"
            draw(figure, caption, runs, output / f"figure-{number}.png")
            caption += f"\nAssumed: a swing of {swing:g}"
            draw(figure.of_chat(), caption, swung, output / f"figure-{number}-swinging.png")
    except OSError as error:
        raise ConfigError(f"cannot write to --output {str(output)!r}: {error.strerror}") from None
    click.echo(text)
    to_stderr(f"Of {len(claims[0])} claims, {count(claims[0])} hold, and {count(claims[1])} with the swing")
    to_stderr(f"Wrote the figures and this table to {output}")
