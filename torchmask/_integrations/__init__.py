"""Brings torchmask to models and code that were written without it."""
