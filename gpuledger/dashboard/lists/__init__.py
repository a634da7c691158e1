"""What each list filters by, sorts by, shows and exports. The API's lists use the filters."""
