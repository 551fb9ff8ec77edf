"""A bank of written skills that grows between rounds of training.

failed groups ─ retry ─▶ cases ─ analyst ─▶ cards ─ compiler ─▶ candidates ─ gate ─▶ the next bank
"""
