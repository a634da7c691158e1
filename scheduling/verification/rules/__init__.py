"""Pure rules that compare allocated GPUs with observed ones. No Django and no I/O."""
