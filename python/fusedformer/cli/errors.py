from importlib.util import find_spec
from typing import NoReturn

import typer


def fail(message: str) -> NoReturn:
    """Ends the command with one line, which says what the user can put right."""
    typer.echo(f"Error: {' '.join(message.split())}", err=True)
    raise typer.Exit(2)


def require_extra(purpose: str, module: str) -> None:
    if find_spec(module) is None:
        fail(f'{purpose} needs {module}: pip install "fusedformer[bench]"')
