"""Turns tasks into scored groups of episodes."""
