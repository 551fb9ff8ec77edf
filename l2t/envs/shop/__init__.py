"""A shop in this process: catalogue ─ search ─▶ pages ─ purchase ─▶ scores against the task's hidden goal."""

from l2t.envs.shop.env import shop_factory

__all__ = ["shop_factory"]
