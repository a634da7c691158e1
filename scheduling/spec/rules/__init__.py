"""The language of constraints and affinities.

`validation` turns a rule as it was written into its normal form, or refuses it. `nodes` and
`devices` judge a rule in normal form against one node or one GPU.
"""
