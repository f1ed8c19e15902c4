"""Batches: reading rows from columns, joining and splitting them, and loaders."""
