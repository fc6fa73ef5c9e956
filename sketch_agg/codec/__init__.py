"""Stateless tensor functions that turn an update into residues and a sum back into a mean."""
