"""Answers a request: checks that it fits in memory, tries the routes in turn, and collects what they find."""
