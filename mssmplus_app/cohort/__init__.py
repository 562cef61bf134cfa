"""Who is in a study: the values of its tables, and a role for every scan."""
