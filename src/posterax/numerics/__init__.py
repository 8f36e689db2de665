"""Numerical building blocks: covariance factors, compensated sums and optimization."""
