"""Clients for hosted models, with retries, rate limits, the request cache and cost accounting."""
