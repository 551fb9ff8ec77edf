"""Reinforcement learning and self-distillation for language models."""
