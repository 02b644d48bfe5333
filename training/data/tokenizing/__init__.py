"""From documents to stored tokens."""
