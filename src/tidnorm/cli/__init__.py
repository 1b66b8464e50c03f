"""The command line: argument parsing and nothing else.

Each command imports its work inside its function, so that `--help` does not wait for torch.
"""

import typer

from tidnorm.cli.compare import compare
from tidnorm.cli.diagnose import diagnose
from tidnorm.cli.distill import distill
from tidnorm.cli.ending import Interruptible, errors_explained
from tidnorm.cli.export import export
from tidnorm.cli.predict import predict
from tidnorm.cli.study import study

app = typer.Typer(
    cls=Interruptible, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command()(compare)
app.command()(diagnose)
app.command()(distill)
app.command()(export)
app.command()(predict)
app.command()(study)


@app.callback()
def _root() -> None:
    """Transformers with batch normalization that folds away at inference."""


def main() -> None:
    with errors_explained():
        app()
