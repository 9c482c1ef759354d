"""`predict`."""

import argparse
from pathlib import Path

from medquorum.cli.terminal import Commands, add_command, progress
from medquorum.errors import InputError

_OTHER_FORMATS = (".xlsx", ".xls", ".parquet", ".tsv", ".json", ".gz")


def register(commands: Commands) -> None:
    predict = add_command(commands, "predict", _predict, "apply a run's model to a table")
    predict.add_argument("folder", type=Path, metavar="DIR", help="a run folder, or its model.safetensors")
    predict.add_argument("data", type=Path, metavar="DATA", help="a table with the model's columns")
    predict.add_argument("--out", type=Path, required=True, metavar="FILE.csv", help="a new file")


def _predict(args: argparse.Namespace) -> None:
    """Write a row of predictions for each row of DATA, in order."""
    from medquorum.runtime.new_files import refuse_existing, write_csv
    from medquorum.runtime.saved import load

    refuse_existing(args.out)
    if args.out.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"{args.out}: predictions are written as CSV.\nGive a name that ends in .csv.")
    columns = load(args.folder).columns(args.data, lambda line: progress(f"warning: {line}"))
    write_csv(args.out, columns)
    progress(f"Wrote {len(columns['prediction']):,} predictions to {args.out}")
    if args.out.resolve().is_relative_to(args.folder.resolve()):
        progress("warning: the run folder now holds patients' predictions. Move them before you share it.")
