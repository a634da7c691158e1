"""What happens when the server's clock is stepped. docs/faults.md says what users see."""
