"""Finds which structure suits each layer, by trying."""
