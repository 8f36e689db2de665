"""The implementation of `importance`: streaming importance sampling from the prior."""
