"""Extracts facts from the cleaned text. The rules in causes/ interpret them."""
