"""Transport against refits, on questions that weights alone seldom answer."""
