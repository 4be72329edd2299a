"""The audit: how generators differ from each other, from reference images, and across releases."""
