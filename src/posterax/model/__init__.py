"""Model specifications: inverse problems, state-space models and host simulators."""
