"""Showing the same fleet as a real NetBox, side by side: python -m benchmarks.netbox --help"""
