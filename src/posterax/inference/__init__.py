"""Inference methods: each computes a posterior from a problem and observed data."""
