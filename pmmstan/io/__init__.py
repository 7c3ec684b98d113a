"""Saved fits, in the format of docs/saving.md, and export to ArviZ."""
