"""Migrations of the fits and Stan files that earlier releases wrote."""
