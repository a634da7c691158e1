"""The language of constraints and affinities.

A rule has a left side, an operator and a right side. A side is either a literal or a target, which
is a name such as ${meta.rack} that is looked up on a node or a GPU.

    language.py     the operators and targets
    validation.py   turns a rule as it was written into its normal form, or refuses it
    evaluation.py   judges a rule in normal form against one node or one GPU
    values.py       parses and compares numbers, quantities, versions, patterns and sets
"""
