"""The HCL language: python-hcl2 parses it, and this package evaluates the result.

syntax.py        parses text into blocks and attributes
sections.py      reads one block's attributes and child blocks; the way in for Nomad's reader
variables.py     builds a file's scope from its variables, whose types are in variable_types.py
expressions.py   evaluates expressions, with templates.py for strings and functions.py for calls
values.py        the values, the errors, and the budget that limits all evaluation
"""
