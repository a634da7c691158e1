"""The pages. They read through selectors, and write only through the apps' services."""
