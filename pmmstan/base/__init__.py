"""The interfaces and records that every stage of a fit shares."""
