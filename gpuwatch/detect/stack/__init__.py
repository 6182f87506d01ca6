"""Findings about software that does not fit the card or the driver."""
