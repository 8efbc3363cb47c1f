"""Loads the compiled operators and calls them, also under vmap and on DTensors."""
