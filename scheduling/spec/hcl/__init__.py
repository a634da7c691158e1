"""The HCL language: python-hcl2 parses it, and this package evaluates the result."""
