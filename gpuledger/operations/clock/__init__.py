"""What happens when the server's clock is stepped. See docs/reference/failures.md."""
