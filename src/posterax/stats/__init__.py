"""Statistics of weighted draws: moments, tail diagnostics, quantiles and resampling."""
