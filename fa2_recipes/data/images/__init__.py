"""Finds and checks the images of rows, and works out the tokens that stand for them. Only these files need Pillow."""
