"""What every app needs and none owns: errors, database helpers, CSV cells and the admin's base."""
