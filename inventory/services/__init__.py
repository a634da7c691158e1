"""Every write to the inventory. Pages, admin, API and tasks all come through here."""
