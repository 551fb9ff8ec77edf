"""Recipes: their schema, and how they are read from YAML. This package imports no torch."""
