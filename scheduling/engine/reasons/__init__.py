"""Says why a job waits.

explain.py is the way in. outlook.py decides whether the job could ever fit, funnel.py finds the
rule that excludes each node, and wording.py writes the detailed sentences.
"""
