"""Result types and status codes."""
