"""Sensitivity, accounting, cohort samplers and the ledger. Imports no TensorFlow."""
