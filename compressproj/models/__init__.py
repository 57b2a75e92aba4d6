"""Whole models: compress, freeze, save, load and export."""
