import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.gpu.paths import ROOT
from benchmarks.gpu.run import Options, run_stages
from benchmarks.gpu.stages import PARTS, STAGES
from benchmarks.gpu.worker import FAULTS

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.command()
def run(
    part: Annotated[int | None, typer.Option(min=1, max=len(PARTS))] = None,
    stage: Annotated[
        list[str] | None, typer.Option(help=f"Instead of a part: {', '.join(STAGES)}.")
    ] = None,
    minutes: Annotated[float, typer.Option(min=0, help="The command ends within these.")] = 8.5,
    output: Path = ROOT / "build" / "gpu",
    build: Annotated[
        bool | None, typer.Option(help="Compile first. By default only a rehearsal does not.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="By default, one a core.")] = None,
    rehearse: Annotated[bool, typer.Option(help="Run on the CPU, at tiny sizes.")] = False,
    inject: Annotated[
        list[str] | None,
        typer.Option(help=f"FAULT:TEXT, in a rehearsal: cases with TEXT {', '.join(FAULTS)}."),
    ] = None,
) -> None:
    """Build, then check, test and measure, for as long as the budget lasts."""
    if (part is None) == (not stage):
        raise typer.BadParameter("give either --part or --stage")
    chosen = PARTS[part] if part else stage or []
    if unknown := set(chosen) - STAGES.keys():
        raise typer.BadParameter(f"no stage {min(unknown)!r}; choose from {', '.join(STAGES)}")
    faults = {text: fault for fault, _, text in (entry.partition(":") for entry in inject or [])}
    if faults and not (rehearse and set(faults.values()) <= set(FAULTS)):
        raise typer.BadParameter(f"--inject needs --rehearse, and one of {', '.join(FAULTS)}")
    # Unwinding ends the workers and saves the results.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    names = [name for name in STAGES if name in chosen]
    passed = run_stages(
        [STAGES[name] for name in names],
        output.resolve() / (f"part-{part}.json" if part else f"{'_'.join(names)}.json"),
        Options(60 * minutes, not rehearse if build is None else build, workers, rehearse, faults),
    )
    raise typer.Exit(0 if passed else 1)


@app.command()
def adopt(
    files: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False)],
    root: Annotated[Path, typer.Option(help="Write under this folder instead.")] = ROOT,
) -> None:
    """Rewrite the backend table, the tiles and the docs from results."""
    # `run` does without matplotlib.
    from benchmarks.gpu.adoption.adopt import adopt_results
    from benchmarks.gpu.adoption.evidence import UnusableResults

    try:
        adopt_results(files, root.resolve())
    except UnusableResults as error:
        print(f"Nothing was adopted: {error}.", file=sys.stderr)
        raise typer.Exit(1) from None


if __name__ == "__main__":
    app()
