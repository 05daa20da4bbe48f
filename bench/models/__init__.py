"""Measurements on whole transformers models."""
