"""Command-line options that all the benchmarks share."""

from pathlib import Path

import click

from benchmarks.tables import RESULTS


class Several(click.Choice):
    """Choices separated by commas."""

    def __init__(self, choices):
        super().__init__(list(choices), case_sensitive=False)

    def convert(self, value, param, ctx):
        convert_one = super().convert
        return list(dict.fromkeys(convert_one(each.strip(), param, ctx) for each in value.split(",")))


def several(*names, choices, help):
    return click.option(*names, type=Several(choices), help=f"Comma-separated. {help}")


def rounds(default):
    return click.option("-r", "--rounds", type=click.IntRange(1), default=default, show_default=True)


scale = click.option(
    "--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiplies the numbers of jobs."
)
output = click.option(
    "-o", "--output", type=click.Path(file_okay=False, path_type=Path), default=RESULTS, help="Where results are saved."
)
