"""Tracing of user functions to jaxprs, which identify a model by its computation at each call."""
