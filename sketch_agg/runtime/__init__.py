"""An in-process TFF execution context that streams the cohort."""
