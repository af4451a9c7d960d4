import typer

from fusedformer.cli.bench import bench
from fusedformer.cli.check import check
from fusedformer.cli.info import info

app = typer.Typer(
    help="Fused Transformer kernels for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(info)
app.command()(check)
app.command()(bench)
