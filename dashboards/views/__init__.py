"""One Streamlit script for each page."""
