"""Reads the line that a trainer prints for each step."""


def step_values(line: str) -> dict[str, float]:
    """`step:N - key:value - ...` as numbers. Any other line gives none."""
    pairs = (pair.split(":") for pair in line.split(" - ")) if line.startswith("step:") else ()
    return {key: float(value) for key, value in pairs}
