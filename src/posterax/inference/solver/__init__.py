"""The Monte Carlo stages of `solve`.

`search` finds the modes, and `adaptive_importance` samples from a mixture at them. If its
weights are rejected, `chains` runs HMC, and if the chains do not mix, `smc` runs tempered SMC. Each
is a step function on one `SolverState`, which `driver` repeats eagerly or traces into XLA loops.
"""
