"""Findings about stalls and failing cards and links."""
