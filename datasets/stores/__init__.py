"""Folders of chunks, on disk or behind a URL. tensorstore does the requests, retries, credentials and decoding."""
