"""The on-disk format of a workspace. No other package defines its file names."""
