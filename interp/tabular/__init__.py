"""Reading and writing users' tables: CSV, xlsx, JSON Lines and Parquet."""
