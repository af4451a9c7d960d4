from fusedformer.cli.app import app

app(prog_name="python -m fusedformer")
