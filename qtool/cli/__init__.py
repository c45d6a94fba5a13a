"""The command line. Commands parse, call and print; they import the rest of qtool only when they run."""

try:
    from typing import Any

    import click

    from qtool.cli.calibrate import calibrate
    from qtool.cli.common import INTERRUPTED
    from qtool.cli.inspect import inspect
    from qtool.cli.measure import measure
    from qtool.cli.quantize import quantize
    from qtool.cli.record import record
    from qtool.version import __version__
except KeyboardInterrupt:
    raise SystemExit(130) from None  # Ctrl-C while these load; `common.INTERRUPTED` may not exist yet


class _Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        # On Windows click would take a pattern such as --exclude '*' for a glob of files.
        return super().main(*arguments, **{"windows_expand_args": False, **options})

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # before a command watches for it; click would exit 1, which means a missed gate
            raise SystemExit(INTERRUPTED) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="qtool")
def main() -> None:
    """Turn a float ONNX model into an int8 one that is faster on onnxruntime and still right.

    Exit codes: 0 done, 1 a gate or floor was missed, 2 bad usage or input, 70 a fault in qtool.
    """


main.add_command(inspect)
main.add_command(calibrate)
main.add_command(quantize)
main.add_command(record)
main.add_command(measure)
