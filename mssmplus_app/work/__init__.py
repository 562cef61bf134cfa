"""Resumable work: what is done already, what the rest will take, and where it runs."""
