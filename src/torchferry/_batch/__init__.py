"""Batches: what a row is, and how rows are picked, joined, split and placed."""
