"""Web environments, which share one text view of a page and one set of actions."""
