"""A run folder's records, their earlier formats, and the base model that they name. Needs no torch."""
