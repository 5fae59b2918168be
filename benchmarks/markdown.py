"""Numbers and tables as text."""

from collections.abc import Iterable, Sequence


def seconds(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


def size(n_bytes: float | None) -> str:
    if n_bytes is None:
        return ""
    return f"{n_bytes / 1e6:.3g} MB" if n_bytes < 0.9995e9 else f"{n_bytes / 1e9:.3g} GB"


def ratio(value: float) -> str:
    return f"{value:.3g}x" if value < 999.5 else f"{value:,.0f}x"


def target(text: str, met: bool) -> str:
    return f"{text}: {'met' if met else '**missed**'}"


def line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(map(line, (header, ["---"] * len(header), *rows)))
