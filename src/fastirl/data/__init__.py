"""Episodes as read-only arrays, their readers, and sampling units."""
