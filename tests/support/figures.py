"""For the benchmarks."""

import statistics


def spread(values, unit):
    return f"{statistics.median(values):.3g}{'' if unit == '%' else ' '}{unit} ({min(values):.3g}-{max(values):.3g})"
