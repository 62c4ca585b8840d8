"""`lanewise profile`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from lanewise.cli import options
from lanewise.cli.feeds import given_or_random_feeds
from lanewise.cli.files import write_file
from lanewise.cli.terminal import duration_text, json_text, say, say_json, say_table, shortened

_NAME_WIDTH = 40


@click.command()
@options.model_options()
@options.inputs_argument
@click.option("--runs", type=click.IntRange(min=1), default=20, metavar="N", help="The median of these. Default: 20.")
@click.option("--top", type=click.IntRange(min=1), metavar="N", help="List only the slowest nodes, slowest first.")
@click.option("--trace", type=options.output_path(".json"), help="Write a Chrome trace, for Perfetto: .json.")
@click.option("--plot", type=options.output_path(".png", ".svg", ".pdf"), help="Draw a roofline: .png, .svg or .pdf.")
@options.json_option
def profile(
    model: options.Model,
    inputs: Sequence[str],
    runs: int,
    top: int | None,
    trace: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Time each node against the machine's limits.

    The limits are measured on the spot. Without INPUT files the inputs are random.
    """
    from lanewise.backends.native.peaks import measure
    from lanewise.cli import roofline
    from lanewise.simd import host

    if reason := host.unavailable_reason():
        raise click.ClickException(f"the machine's limits cannot be measured: {reason}")
    figure = roofline.new_figure() if plot else None
    runtime = model.load()
    profiles = runtime.profile(given_or_random_feeds(inputs, runtime, model.shapes), runs=runs)
    limits = measure(runtime.threads)
    points = [roofline.place(each, limits) for each in profiles]
    total = sum(point.seconds for point in points)
    overall = sum(point.seconds * (point.share_of_limit or 0) for point in points) / (total or 1)
    if trace:
        events = [
            {"name": p.operators, "ph": "X", "pid": 1, "tid": 1, "ts": p.start * 1e6, "dur": p.seconds * 1e6}
            | {"cat": p.backend, "args": p._asdict()}
            for p in points
        ]
        write_file(trace, lambda file: file.write(json_text({"traceEvents": events}).encode()))
    if plot:
        roofline.draw(figure, points, limits, Path(model.path).name)
        write_file(plot, lambda file: roofline.save(figure, file, plot.suffix))
    listed = sorted(points, key=lambda point: -point.seconds)[:top] if top else points
    if as_json:
        measured = asdict(limits) | {"levels": [level._asdict() for level in limits.levels]}
        nodes = [point._asdict() for point in listed]
        say_json({"limits": measured, "seconds": total, "share_of_limit": overall, "nodes": nodes})
        return
    rows = [
        (
            f"{p.seconds * 1e6:9.1f}",
            f"{p.seconds / (total or 1):6.1%}",
            *(f"{amount / (p.seconds or 1) / 1e9:6.1f}" for amount in (p.flops, p.bytes)),
            "" if p.share_of_limit is None else f"{p.share_of_limit:5.0%} of {p.limit}",
            p.operators if p.backend == "native" else f"{p.operators} ({p.backend})",
            shortened(p.name, _NAME_WIDTH),
        )
        for p in listed
    ]
    say_table([("       us", "  time", " GOP/s", "  GB/s", "share of limit", "operators", "name"), *rows], indent=0)
    say(f"Total: {duration_text(total)}, {overall:.0%} of the limit, on {limits.threads} thread(s) of {limits.target}")
    peaks = (f"{name} {rate / 1e9:.0f} GOP/s" for name, rate in limits.operations_per_second.items())
    say(f"Limits: {', '.join([*peaks, *(f'{n} {rate / 1e9:.0f} GB/s' for n, _, rate in limits.levels)])}")
    say("Operations are those of the plain algorithm, so a share can pass 100% where Winograd or sparsity saves some.")
