"""Serve runs over HTTP: the API, live streams, the page and reviews."""
