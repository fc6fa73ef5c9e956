"""Mean estimation, audits, sweeps and reports."""
