"""Reads sizes and private settings off transformers' models."""
