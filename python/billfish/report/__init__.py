"""`python -m billfish.report URL` scores and times a running server. See docs/serving-v4.md."""
