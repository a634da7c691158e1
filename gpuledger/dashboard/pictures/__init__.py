"""Pictures, drawn on the server without inline styles, which the CSP forbids."""
