"""Counter-based random numbers, which do not depend on how draws are chunked."""
