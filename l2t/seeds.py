"""Every random choice takes its seed from the run's seed and its place in the run, so a resume needs no generator."""

import hashlib


def derive_seed(*place: int | str) -> int:
    """A 62-bit seed. Neighbouring places get unrelated seeds, because vLLM gives sample i the seed plus i."""
    return int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:8], "big") >> 2
