"""Turns input of any size, encoding and formatting into clean lines of text."""
