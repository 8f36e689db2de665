"""Model checks: posterior predictive draws and simulation-based calibration."""
